"""`as_detector` and `load_detector`, and what an adapter says of itself."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch

from mart.assembly.loading import load_detector
from mart.detectors import BitDepth, Defended, as_detector
from mart.detectors.adapters.transformers.inputs import OwnPreprocessing, Preprocessing
from mart.detectors.registry import family_libraries
from mart.errors import UserError
from mart.runtime.randomness import Draws, drawing_by_image, seeded
from mart.storage.checkpoints import load_checkpoint
from mart.storage.fingerprints import fingerprints
from tests import families
from tests.helpers import run

CPU = torch.device("cpu")


def two_boxes(images):
    boxes = np.array([[0, 0, 5, 5], [1, 1, 9, 9]])
    return [
        {"boxes": boxes, "scores": [0.2, image.mul_(2).mean().item()], "labels": [1, 2]}
        for image in images
    ]


def test_a_function_gives_sorted_detections_and_nothing_else():
    detector, image = (
        as_detector(two_boxes, class_names=["car", "bus"]),
        torch.full((3, 9, 9), 0.25),
    )
    (found,) = detector([image]).detections
    assert found["labels"].tolist() == [2, 1]
    assert found["boxes"][0].tolist() == [1, 1, 9, 9]
    assert image.max() == 0.25
    defended = Defended(detector, BitDepth())
    assert defended.look_for_gradient(image)
    assert (defended.gives, defended.class_names) == ({"detections"}, ["car", "bus"])
    assert defended([image * torch.nan, image]).overflowed.tolist() == [True, False]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (torch.zeros(1, 6), "gave a Tensor"),
        ([{"boxes": []}], r"keys \['boxes'\]"),
        ([{"boxes": [[0, 0, 1]], "scores": [1], "labels": [1]}], r"boxes \(1, 3\)"),
        ([{"boxes": [[0, 0, 1, 1]], "scores": [1], "labels": [0]}], "label 0"),
    ],
)
def test_a_function_s_wrong_output_is_shown(output, message):
    with pytest.raises(UserError, match=message):
        as_detector(lambda images: output)([torch.zeros(3, 4, 4)])


def test_the_caller_s_model_and_adapter_stay_as_they_were(detector):
    model = detector.model.to(memory_format=torch.contiguous_format)
    assert as_detector(model, class_names=["a", "b"]).network is model
    assert all(weight.is_contiguous() for weight in model.parameters())
    assert as_detector(detector, class_names=["__background__", "a", "b"]).class_names == ["a", "b"]
    assert detector.class_names is None
    with pytest.raises(UserError, match=r"3 names .* has 2 classes"):
        as_detector(model, class_names=["a", "b", "c"])


def test_the_fingerprint_follows_what_the_outputs_depend_on(detector, dataset):
    first = detector.fingerprint()
    same = copy.deepcopy(detector).eval().to(memory_format=torch.contiguous_format)
    same(*([part] for part in dataset[0]))
    assert same.fingerprint() == first
    seen = {first, *(Defended(detector, BitDepth(bits)).fingerprint() for bits in (3, 4))}
    for change in (
        lambda model: setattr(model.roi_heads, "score_thresh", 0.5),
        lambda model: setattr(model.transform, "min_size", (64,)),
        lambda model: model.backbone.body.bn1.bias.add_(1),
    ):
        change(detector.model)
        seen.add(detector.fingerprint())
    assert len(seen) == 6


def journal_key(detector):
    return fingerprints({"key": detector}, lambda: None, family_libraries())[0]["key"]


def test_an_adapter_s_key_outlasts_a_rename_and_a_new_attribute(detector):
    defended = Defended(detector, BitDepth())
    before = journal_key(defended)
    for part in defended, detector:
        part.__class__ = type("Renamed", (type(part),), {"__module__": type(part).__module__})
        part.new_attribute = 1
    assert journal_key(defended) == before


def test_the_preprocessing_of_transformers_keeps_the_key_that_journals_have_stored():
    assert journal_key(Preprocessing()) == "b52b4aaa89ba4e01"
    own = OwnPreprocessing(families.transformers_model("detr")[1])
    own.processor = None  # its settings depend on the release of transformers
    assert journal_key(own) == "12f10372a66f422b"


def test_a_user_s_transform_is_described_without_its_address():
    class Blur:
        def __init__(self, radius):
            self.radius, self.cache = radius, object()

    first, same, other = (Defended(two_boxes, Blur(radius)) for radius in (1, 1, 2))
    assert first.fingerprint() == same.fingerprint() != other.fingerprint()
    assert "0x" not in repr(Defended(first, lambda colours: colours).settings())


def test_a_random_defence_draws_for_each_image_as_it_would_alone():
    detector, images = Defended(two_boxes, torch.rand_like), [torch.zeros(3, 4, 4)] * 2
    with drawing_by_image([Draws(1, CPU), Draws(2, CPU)]):
        together = detector(images).detections[1]["scores"]
    with seeded(2, CPU):
        assert torch.equal(detector(images[:1]).detections[0]["scores"], together)


@pytest.mark.slow
def test_a_run_s_detector_loads_behind_its_defence(evaluate, detector, dataset, tmp_path):
    run(tmp_path / "run", *evaluate, "defense=bit_depth", "defense.bit_depth.bits=2")
    images = [dataset[0][0]]
    for path, expected in (
        (tmp_path / "run", Defended(detector, BitDepth(2))),
        (tmp_path / "run/checkpoints/last.ckpt", detector),
    ):
        with torch.inference_mode():
            loaded = load_detector(path)
        assert not any(weight.is_inference() for weight in loaded.parameters())
        assert loaded.detection_limit == 100
        assert loaded.class_names == ["pedestrian", "vehicle"]
        assert not any(part.training for part in loaded.modules())
        torch.testing.assert_close(loaded(images).detections, expected(images).detections)


@pytest.mark.slow
def test_loading_a_detector_imports_no_lightning(trained):
    code = "import sys; from mart.assembly.loading import load_detector as load; "
    code += "load(sys.argv[1]); sys.exit('pytorch_lightning' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, trained], check=True)


def test_a_lone_checkpoint_runs_nothing_that_it_names(trained, tmp_path):
    trap = {"_target_": "os.makedirs", "name": str(tmp_path / "sprung")}
    checkpoint = load_checkpoint(trained / "checkpoints/last.ckpt")
    checkpoint.config = f"{{model: {trap}, defense: {{trap: {trap}}}}}"
    checkpoint.save(tmp_path / "config.ckpt")
    assert load_detector(tmp_path / "config.ckpt").class_names == ["pedestrian", "vehicle"]
    checkpoint.model_settings["min_size"] = trap
    checkpoint.save(tmp_path / "settings.ckpt")
    with pytest.raises(UserError, match=r"model_settings\.min_size"):
        load_detector(tmp_path / "settings.ckpt")
    checkpoint.model_settings["min_size"], checkpoint.architecture = 96, "os.makedirs"
    checkpoint.save(tmp_path / "architecture.ckpt")
    with pytest.raises(UserError, match="none of mart's models"):
        load_detector(tmp_path / "architecture.ckpt")
    assert not (tmp_path / "sprung").exists()
