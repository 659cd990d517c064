"""A transformers folder is loaded whole or refused, and prepares pictures as its processor does."""

import json

import pytest
import safetensors.torch
import torch

import mart
from mart.detectors import hugging_face, transformers_model
from mart.detectors.adapters.transformers.inputs import OwnPreprocessing, usual_processor
from mart.errors import MartWarning, UserError
from mart.pixels import to_levels
from tests import families

transformers = pytest.importorskip("transformers")


@pytest.fixture
def folder(tmp_path):
    for part in families.transformers_model("detr"):
        part.save_pretrained(tmp_path / "detr")
    return tmp_path / "detr"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("build", [transformers_model, hugging_face])
@pytest.mark.parametrize("fault", ["prefix", "label", "heads", "one tensor"])
def test_a_tensor_that_would_stay_random_is_refused_by_name(fault, build, folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    named = "bbox_predictor.layers.0.bias is missing"
    if fault == "prefix":
        weights = {f"net.{key}": value for key, value in weights.items()}
    elif fault == "heads":
        weights = {key: value for key, value in weights.items() if key.startswith("model.")}
    elif fault == "one tensor":
        del weights["bbox_predictor.layers.0.bias"]
    else:
        edit(folder / "config.json", id2label=dict(enumerate([*families.NAMES, "dog"])))
        named = r"class_labels_classifier.bias is \(4,\) there and \(5,\) here"
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=named):
        build(repo=str(folder))


@pytest.mark.slow
@pytest.mark.parametrize("kind", families.TRANSFORMERS)
def test_a_head_that_is_replaced_on_purpose_is_new(kind, tmp_path):
    for part in families.transformers_model(kind):
        part.save_pretrained(tmp_path)
    assert transformers_model(repo=str(tmp_path), num_classes=7).class_count == 6


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("config", {"decoder_layers": 10**7}, "decoder_layers=10000000"),
        ("config", {"num_queries": 100_000}, "num_queries=100000"),
        ("config", {"id2label": None, "num_labels": 10**9}, "num_labels=1000000000"),
        ("config", {"encoder_ffn_dim": 10**9}, "asks for a tensor"),
        ("config", {"backbone_config": {"model_type": "resnet", "depths": [10**7]}}, "depths="),
        ("config", {"attn_implementation": "not a kernel"}, "attn_implementation="),
        ("preprocessor_config", {"size": {"height": 10**5, "width": 9}}, "height=100000"),
        ("preprocessor_config", {"size": "large"}, "image processor of .* can't be loaded"),
    ],
)
def test_a_boundless_or_damaged_config_is_refused(file, changes, named, folder):
    edit(folder / f"{file}.json", **changes)
    with pytest.raises(UserError, match=named):
        transformers_model(repo=str(folder))


def test_the_code_in_a_folder_never_runs(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w').close()")
    classes = ("AutoConfig", "AutoModelForObjectDetection", "AutoImageProcessor")
    for name in ("config.json", "preprocessor_config.json"):
        edit(folder / name, auto_map=dict.fromkeys(classes, "own.Thing"))
    assert transformers_model(repo=str(folder)).class_names == families.NAMES
    assert not (tmp_path / "marker").exists()


class Inverting(transformers.DetrImageProcessor):
    def preprocess(self, images, **settings):
        return super().preprocess(255 - images, **settings)


@pytest.mark.parametrize(
    "kind", ["RfDetr", "Detr", "ConditionalDetr", "DeformableDetr", "Yolos", "RTDetr", "own"]
)
def test_pictures_are_prepared_as_the_processor_does(kind):
    make = Inverting if kind == "own" else getattr(transformers, f"{kind}ImageProcessor")
    processor = make(size={"height": 32, "width": 48})
    (image,) = families.pictures(1, (100, 150))
    expected = processor(to_levels(image), return_tensors="pt")["pixel_values"][0]
    prepared = OwnPreprocessing(processor)(image.requires_grad_())
    one_level = 1 / 255 / 0.224  # it rounds to 8 bits after each direction of resizing
    assert (prepared - expected).abs().max() < 1.01 * one_level
    assert torch.autograd.grad(prepared.sum(), image)[0].any()


def test_dab_detr_without_a_processor_keeps_the_picture_s_shape_and_normalises():
    processor = usual_processor(transformers.DabDetrConfig())
    assert processor.do_normalize
    assert "shortest_edge=800, longest_edge=1333" in str(OwnPreprocessing(processor))


def test_hf_detr_takes_the_size_and_colours_of_the_saved_processor(folder):
    assert hugging_face(repo=str(folder)).preprocessing.sides == (64, 96)
    edit(folder / "preprocessor_config.json", image_mean=[0.0] * 3, image_std=[1.0] * 3)
    (image,) = families.pictures(1)
    torch.testing.assert_close(hugging_face(repo=str(folder)).preprocessing(image), image)


def test_a_model_without_its_processor_says_which_size_it_gets(folder):
    (folder / "preprocessor_config.json").unlink()
    model = transformers.AutoModelForObjectDetection.from_pretrained(folder)
    with pytest.warns(MartWarning, match="no image processor.*shortest_edge=800"):
        assert mart.as_detector(model).guesses_size


def test_all_of_detr_s_backbone_can_learn(folder):
    def frozen(**settings):
        model = transformers_model(repo=str(folder), pretrained=False, **settings).model
        return [name for name, weight in model.named_parameters() if not weight.requires_grad]

    assert frozen()
    assert not frozen(trainable_backbone_layers=5)
