"""What `fit` of a universal attack takes, and that it always takes all its steps."""

import pytest
from torch.utils.data import DataLoader, IterableDataset, Subset

import mart
from mart import attacks
from mart.attacks.methods import fit_batches
from mart.data import CocoDetection
from mart.errors import MartWarning, UserError
from mart.evaluation.batches import collate
from tests.tiny import CLASSES, Tiny, picture, write_pictures

SAMPLES = [picture(number) for number in range(1, 5)]
BATCHES = [collate(SAMPLES[:2]), collate(SAMPLES[2:])]
STEPS = 5


class Stream(IterableDataset):
    def __init__(self):
        self.samples = iter(SAMPLES)

    def __iter__(self):
        return self.samples


def detector(class_names=CLASSES):
    return mart.as_detector(Tiny(), class_names=class_names)


def fitted(data, model=None, **settings):
    attack = attacks.universal_patch(size=0.5, resolution=8, steps=STEPS, **settings)
    stats = attack.fit(model or detector(), data)
    assert (len(stats.values), stats.dead_gradients) == (STEPS, 0)
    return attack.picture


def only(label, sample):
    image, target = sample
    kept = target["labels"] == label
    return image, {**target, "boxes": target["boxes"][kept], "labels": target["labels"][kept]}


def test_it_goes_round_the_batches_until_its_steps_are_done():
    expected = fitted(BATCHES * 3)
    assert fitted(BATCHES).equal(expected)
    assert fitted(iter(BATCHES)).equal(expected)


def test_it_goes_round_what_can_be_read_only_once():
    assert fitted(each for each in SAMPLES).equal(fitted(Stream()))
    fitted(DataLoader(Stream(), batch_size=2, collate_fn=collate))


def test_it_takes_a_loader_or_a_data_set_of_any_length():
    fitted(DataLoader(SAMPLES, batch_size=3, collate_fn=collate))
    fitted(SAMPLES[:1])
    in_levels = [((image * 255).round().byte(), target) for image, target in SAMPLES]
    assert fitted(Subset(SAMPLES, range(4))).equal(fitted(in_levels))


def test_a_stream_that_is_too_large_to_keep_says_so(monkeypatch):
    monkeypatch.setattr(fit_batches, "_MOST_KEPT_BYTES", 1)
    with pytest.warns(MartWarning, match="ended after 2 items.*the first 1"):
        fitted(iter(BATCHES))


@pytest.mark.parametrize("data", [[], iter([]), [([], [])], DataLoader([])])
def test_empty_data_is_refused(data):
    with pytest.raises(UserError, match="has no image"):
        fitted(data)


@pytest.mark.parametrize("data", [[SAMPLES[0][0]], DataLoader(SAMPLES, batch_size=2)])
def test_data_of_another_form_is_refused(data):
    with pytest.raises(UserError, match=r"takes \(image, target\) samples"):
        fitted(data)


def test_it_takes_the_name_of_a_device():
    attack = attacks.universal_perturbation(resolution=8, steps=2)
    attack.fit(Tiny(), SAMPLES, device="cpu")
    assert attack.is_fitted
    with pytest.raises(UserError, match="device=gpu is unknown"):
        attack.fit(Tiny(), SAMPLES, device="gpu")


def test_the_classes_of_a_data_set_match_by_name(tmp_path):
    data = CocoDetection(*write_pictures(tmp_path, range(1, 5)))
    expected = fitted(data)
    data.use_class_names(CLASSES[::-1])
    assert fitted(Subset(data, range(4))).equal(expected)
    assert data.class_names == CLASSES[::-1]


def test_no_step_is_spent_on_images_without_the_classes_to_hide():
    hiding = {"objective": "hide", "classes": ["green"], "placement": "objects"}
    others = [only(1, each) for each in SAMPLES]
    mixed = [collate([other, sample]) for other, sample in zip(others, SAMPLES, strict=True)]
    assert fitted(mixed, **hiding).equal(fitted(BATCHES, **hiding))
    with pytest.raises(UserError, match="no image with an object that the attack aims at"):
        fitted(others, **hiding)


def test_a_test_fits_it_at_its_threshold_on_the_images_with_the_classes(tmp_path):
    train = [only(1, picture(number)) for number in range(10, 30)] + [picture(30)]
    attack = attacks.universal_perturbation(
        resolution=8, steps=STEPS, objective="hide", classes="green"
    )
    pictures = set()
    for threshold in 0.5, 0.99:
        results = mart.evaluate(
            detector(),
            SAMPLES,
            {"a": attack},
            fit_data=train,
            threshold=threshold,
            output_dir=tmp_path,
        )
        assert not [each for each in results.content["warnings"] if "too weak" in each]
        pictures.add((tmp_path / "attacks/a/picture.png").read_bytes())
    assert len(pictures) == 2


def test_shared_passes_give_the_same_picture(tmp_path):
    pictures = set()
    for batch_size in 1, 2:
        chosen = {"a": attacks.universal_patch(size=0.5, resolution=8, steps=STEPS)}
        folder = tmp_path / str(batch_size)
        settings = {"fit_data": SAMPLES, "batch_size": batch_size, "output_dir": folder}
        mart.evaluate(detector(), [picture(9)], chosen, **settings)
        pictures.add((folder / "attacks/a/picture.png").read_bytes())
    assert len(pictures) == 1


def test_on_objects_a_patch_hides_them_by_default():
    def picture_for(placement, **settings):
        return fitted(BATCHES, placement=placement, **settings)

    assert picture_for("objects").equal(picture_for("objects", objective="hide"))
    assert picture_for("center").equal(picture_for("center", objective="outrank"))


def test_a_fit_starts_from_grey_and_no_fit_is_a_random_control():
    assert (fitted(BATCHES, step_size=1).int() - 127.5).abs().max() <= STEPS
    control = attacks.universal_patch(steps=0)
    control.fit(Tiny(), [])
    assert control.describe().control and control.picture.float().std() > 70
