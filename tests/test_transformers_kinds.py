"""Each kind of detector that transformers has gives its own detections and loss, or is refused."""

import copy

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import mart
from mart.detectors import transformers_model
from mart.errors import MartWarning, UserError
from mart.pixels import to_levels
from mart.runtime.freezing import frozen
from mart.runtime.randomness import seeded
from tests import families, helpers
from tests.families import NAMES, pictures

transformers = pytest.importorskip("transformers")

CPU = torch.device("cpu")
SIZE = 64, 64
GROUPED = ["lw_detr", "rf_detr"]
# `tests/test_conformance.py` has the detections and gradients of the others.
FURTHER = [*GROUPED, "dab-detr", "deimv2", "table-transformer"]
MAPPED = transformers.models.auto.modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES
REFUSED = [kind for kind in MAPPED if kind.startswith("pp_")]
TRUTH = {
    "boxes": torch.tensor([[8.0, 8, 40, 40], [32, 16, 64, 48]]),
    "labels": torch.tensor([1, 3]),
}
NO_TRUTH = {key: values[:0] for key, values in TRUTH.items()}
LABELS = {
    "boxes": torch.tensor([[24, 24, 32, 32], [48, 32, 32, 32]]) / 64,
    "class_labels": torch.tensor([0, 2]),
}


def config_of(kind):
    settings = {"decoder_layers": 2, "decoder_ffn_dim": 16, "num_queries": 8}
    vit = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vit |= {"patch_size": 8, "image_size": 64, "out_indices": [1, 2]}
    stages = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    encoder = {"encoder_layers": 1, "encoder_ffn_dim": 16, "encoder_attention_heads": 2}
    if kind in GROUPED:
        settings |= {"d_model": 32, "group_detr": 3, "class_loss_coefficient": 2}
        settings |= {"decoder_cross_attention_heads": 2}
    if kind == "lw_detr":
        backbone = transformers.LwDetrViTConfig(**vit, num_windows=4, window_block_indices=[0])
        settings["projector_scale_factors"] = [1.0]
    elif kind == "rf_detr":
        backbone = transformers.RfDetrDinov2Config(**vit, num_windows=2)
    elif kind == "deimv2":
        backbone = transformers.RTDetrResNetConfig(**stages, out_indices=[2, 3, 4])
        settings |= encoder | {"d_model": 32, "encoder_hidden_dim": 32, "num_denoising": 4}
        settings |= {"encoder_in_channels": [8] * 3, "decoder_in_channels": [32] * 3}
    else:
        backbone = transformers.ResNetConfig(**stages, out_indices=[4])
        settings |= encoder | {"hidden_size" if kind == "dab-detr" else "d_model": 32}
    settings |= {"backbone_config": backbone, "id2label": dict(enumerate(NAMES))}
    return transformers.AutoConfig.for_model(kind, **settings)


def saved(kind, folder):
    """Save a small model with random weights and its processor, and give both."""
    if kind in families.TRANSFORMERS:
        model, processor = families.transformers_model(kind)
    else:
        torch.manual_seed(0)
        model = transformers.AutoModelForObjectDetection.from_config(config_of(kind))
        for weight in model.parameters():
            if weight.ndim > 1 and weight.numel():
                nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
        families.enliven(model, lambda: model(torch.stack(pictures(4, SIZE))))
        names = {"lw_detr": "DeformableDetr", "rf_detr": "RfDetr", "deimv2": "RTDetr"}
        names |= {"dab-detr": "ConditionalDetr", "table-transformer": "Detr"}
        processor = getattr(transformers, f"{names[kind]}ImageProcessor")()
    processor = type(processor)(size={"height": 64, "width": 64})
    for part in (model, processor):
        part.save_pretrained(folder)
    model.name_or_path = str(folder)
    return model, processor


def own_loss(model, processor, **changes):
    model = copy.deepcopy(model)
    model.config.update(changes)
    inputs = processor([to_levels(each) for each in pictures(2, SIZE)], return_tensors="pt")
    with seeded(0, CPU):
        return model(**inputs, labels=[LABELS, LABELS]).loss


def our_loss(model):
    detector, images = mart.as_detector(model), pictures(2, SIZE)
    with seeded(0, CPU):
        return sum(detector(images, [TRUTH, TRUTH]).losses.values())


class Float64ForFloat32(TorchFunctionMode):
    """Some models ask for float32 on the way, which would swallow a tiny step."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def wide(value):
            return torch.float64 if value is torch.float32 else value

        if func is torch.zeros:  # DAB-DETR's first queries
            kwargs = {"dtype": torch.float64, **(kwargs or {})}
        return func(*map(wide, args), **{key: wide(each) for key, each in (kwargs or {}).items()})


def test_no_kind_is_left_out():
    assert sorted(MAPPED) == sorted({*families.TRANSFORMERS, *FURTHER, *REFUSED})


@pytest.mark.parametrize("kind", [*REFUSED, "owlv2", "grounding-dino"])
def test_another_kind_of_detector_is_refused_by_name(kind, tmp_path):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"This {kind} .*Wrap it in a function"):
        transformers_model(repo=str(tmp_path))


def test_a_model_that_needs_a_text_is_refused_by_name():
    with torch.device("meta"):
        model = transformers.OwlViTForObjectDetection(transformers.OwlViTConfig())
    with pytest.raises(UserError, match="This owlvit needs a text"):
        mart.as_detector(model)


@pytest.mark.parametrize("kind", FURTHER)
def test_a_folder_gives_its_processor_s_detections_and_takes_a_new_head(kind, tmp_path):
    images = pictures(2, SIZE)
    expected = families.transformers_detections(*saved(kind, tmp_path), images)
    with torch.no_grad():
        found = transformers_model(repo=str(tmp_path)).eval()(images).detections
    families.assert_same_detections(found, expected)
    assert transformers_model(repo=str(tmp_path), num_classes=7).class_count == 6


@pytest.mark.parametrize("kind", FURTHER)
def test_the_gradient_agrees_with_finite_differences(kind, tmp_path):
    detector = mart.as_detector(saved(kind, tmp_path)[0].double())
    image = pictures(1, (60, 100))[0].double()

    def value(picture):
        with frozen(detector), Float64ForFloat32():
            (found,) = detector.candidates([picture])
        return (found.scores * (1 + found.boxes.sum(dim=2) / 100)).sum()

    (gradient,) = torch.autograd.grad(value(image.requires_grad_()), image)
    for step in 1e-9 * torch.randn(2, *image.shape, generator=torch.manual_seed(0)).double():
        with torch.no_grad():
            measured = (value(image + step) - value(image - step)) / 2
        assert abs(measured - (gradient * step).sum()) < 1e-2 * gradient.norm() * 1e-9


@pytest.mark.parametrize("kind", dict.fromkeys([*FURTHER, *families.TRANSFORMERS]))
def test_the_loss_is_the_model_s_own(kind, tmp_path):
    model, processor = saved(kind, tmp_path)
    one_group = {"group_detr": 1} if kind in GROUPED else {}
    expected = own_loss(model, processor, auxiliary_loss=False, **one_group)
    torch.testing.assert_close(our_loss(model), expected, rtol=1e-3, atol=0)
    torch.testing.assert_close(
        our_loss(model.train()), own_loss(model, processor), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("kind", GROUPED)
def test_training_learns_all_groups_of_queries_and_detects_with_one(kind, tmp_path):
    model, processor = saved(kind, tmp_path)
    model.train().config.auxiliary_loss = False
    torch.testing.assert_close(our_loss(model), own_loss(model, processor), rtol=1e-3, atol=0)
    (found,) = mart.as_detector(model).candidates(pictures(1, SIZE))
    assert len(found.logits) == model.config.num_queries


@pytest.mark.parametrize("kind", FURTHER)
def test_pgd_raises_the_loss_that_each_image_has_alone(kind, tmp_path):
    detector, images = mart.as_detector(saved(kind, tmp_path)[0]), pictures(2, SIZE)
    attacked = mart.attacks.pgd(eps=2, steps=2).run(detector, images[0], TRUTH).image
    with torch.no_grad():
        before, empty = detector.losses_per_image(images, [TRUTH, NO_TRUTH])
        torch.testing.assert_close(
            empty, detector(images[1:], [NO_TRUTH]).losses, rtol=1e-3, atol=0
        )
        after = detector([attacked], [TRUTH]).losses
    assert sum(after.values()) > sum(before.values())


def test_an_attack_s_loss_asks_no_other_rank(tmp_path):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model, _ = saved("lw_detr", tmp_path)
    alone = our_loss(model)
    # This group's other ranks add nothing to a sum, which would change the loss.
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        assert our_loss(model) == alone
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("kind", GROUPED)
def test_without_a_processor_the_size_is_the_backbone_s(kind, tmp_path):
    saved(kind, tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.warns(MartWarning, match="height=64, width=64"):
        detector = transformers_model(repo=str(tmp_path))
    assert mart.evaluate(detector, [(pictures(1, (60, 100))[0], TRUTH)]).metrics


@pytest.mark.parametrize(("kind", "step"), [("lw_detr", 16), ("rf_detr", 16), ("rt_detr", 32)])
def test_a_size_that_the_model_can_t_take_is_named(kind, step, tmp_path):
    saved(kind, tmp_path)
    detector = transformers_model(repo=str(tmp_path), min_size=72, max_size=72)
    with pytest.raises(UserError, match=f"multiples of {step}.*72 high"):
        detector.eval()(pictures(1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", GROUPED)
def test_the_command_trains_and_attacks(kind, demo, tmp_path):
    saved(kind, tmp_path / kind)
    model = "model=hf", f"model.repo={tmp_path / kind}", "model.min_size=64", "model.max_size=64"
    work = "trainer.max_steps=2", "train_attack=fgsm", "attack=fgsm"
    few = "datamodule.test_dataset.limit=2"
    helpers.run(tmp_path / "run", *demo, *model, *work, few)
    losses = helpers.logged(tmp_path / "run", "training/loss_ce_enc")
    assert losses


@pytest.mark.parametrize("kind", ["detr", "rt_detr", "yolos", "rf_detr", "table-transformer"])
def test_a_model_that_returns_tuples_has_the_same_detections(kind, tmp_path):
    model, processor = saved(kind, tmp_path)
    images = pictures(1, SIZE)
    expected = families.transformers_detections(model, processor, images)
    model.config.return_dict = False
    model.save_pretrained(tmp_path)
    for detector in (mart.as_detector(model), transformers_model(repo=str(tmp_path)).eval()):
        with torch.no_grad():
            families.assert_same_detections(detector(images, [TRUTH]).detections, expected)
        assert detector.model.config.return_dict is False
