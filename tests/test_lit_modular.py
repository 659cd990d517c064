"""`LitModular` under a user's own Trainer."""

import pytest
import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader

from mart import attacks
from mart.datamodules import collate
from mart.evaluation.batches import mirrored
from mart.models import LitModular, Optimization
from mart.runtime import compat
from tests.test_attacks import Toy


def plain_trainer(**options):
    quiet = {
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    arguments = compat.trainer_arguments(accelerator="cpu", precision="32")
    return Trainer(**arguments, **quiet, **{"logger": False, **options})


def test_fits_and_tests_with_plain_loaders(detector, dataset):
    model = LitModular(
        detector, optimizer=Optimization(lr=1e-5), test_attacks={"pgd": attacks.pgd(eps=32)}
    )
    loader, trainer = (
        DataLoader(dataset, batch_size=2, collate_fn=collate),
        plain_trainer(max_epochs=1),
    )
    trainer.fit(model, loader, loader)
    (returned,) = trainer.test(model, loader, verbose=False)
    assert returned["test_metrics/map"] == pytest.approx(model.figures["validation_metrics/map"])
    assert model.figures["test_metrics/pgd/map"] < model.figures["test_metrics/map"] / 2
    assert model.figures["training_metrics/map"] > 0


def test_norms_left_in_eval_mode_stay_there(dataset):
    toy = Toy()
    toy.layers[1].eval()
    loader = DataLoader(dataset, batch_size=2, collate_fn=collate)
    plain_trainer(max_epochs=2).fit(LitModular(toy), loader, loader)
    assert toy.layers[1].num_batches_tracked == 0
    assert toy.layers[2].training


def test_the_schedule_is_torchs_one_cycle_and_biases_do_not_decay():
    optimization, steps = Optimization(name="sgd", lr=0.0125), 1000
    optimizer = optimization(Toy())
    assert [(len(g["params"]), g["weight_decay"]) for g in optimizer.param_groups] == [
        (1, 1e-4),
        (3, 0),
    ]
    reference = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.0125, total_steps=steps)
    for step in range(steps - 1):
        # torch reaches the peak and the end one step sooner.
        ours, tolerance = (step, 0.01) if step < 299 else (step + 1, 1e-6)
        expected = pytest.approx(reference.get_last_lr()[0], rel=tolerance)
        assert optimization.rate_at(ours, steps) == expected
        optimizer.step()
        reference.step()


def test_mirroring_moves_boxes_and_masks_with_the_pixels(dataset):
    image, target = dataset[0]
    flipped, moved = mirrored(image, target)
    for before, after in zip(target["boxes"].long(), moved["boxes"].ceil().long(), strict=True):
        assert after[2] == 128 - before[0]
    assert torch.equal(
        flipped[:, moved["perturbable_mask"]].sort().values,
        image[:, target["perturbable_mask"]].sort().values,
    )
    torch.testing.assert_close(mirrored(flipped, moved), (image, target))
