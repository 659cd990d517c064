"""What weights don't say of themselves is read from the data, tried, and refused if it is wrong."""

import json
import random
import re
from dataclasses import replace

import pytest
import torch
import yaml
from PIL import Image
from torch import nn
from torch.utils.data import Subset
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.transforms import GaussianBlur

import mart
from mart.assembly.detector import build_detector
from mart.assembly.models import shipped_model
from mart.data import CocoDetection
from mart.data.classes import names_for_unnamed_head
from mart.detectors.adapter import Adapter
from mart.detectors.adapters.any_module import Wrapped
from mart.detectors.families import open_weights
from mart.errors import UserError
from mart.evaluation.guesses.naming import name_after_data, try_guesses
from mart.storage.checkpoints import Checkpoint
from tests import families
from tests.helpers import QUICK, checkpoint_of, refusal, results_of, run
from tests.test_saved_weights import relabelled

SIDE = 8


def write_rows(folder, rows, ids):
    """A picture for each row of classes, which count from 0. A class's cell is that bright."""
    folder.mkdir(exist_ok=True)
    images, boxes = [], []
    for number, row in enumerate(rows):
        picture = Image.new("RGB", (SIDE * len(row), SIDE))
        for place, kind in enumerate(row):
            picture.paste((kind % 256,) * 3, (SIDE * place, 0, SIDE * (place + 1), SIDE))
            box = [SIDE * place, 0, SIDE, SIDE]
            boxes.append({"image_id": number, "category_id": ids[kind], "bbox": box})
        picture.save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png"})
    categories = [{"id": each, "name": f"c{kind}"} for kind, each in enumerate(ids)]
    content = {"images": images, "annotations": boxes, "categories": categories}
    (folder / "a.json").write_text(json.dumps(content))
    return CocoDetection(folder, folder / "a.json")


class Reader(nn.Module):
    """Finds each cell, and gives it the label of its class."""

    def __init__(self, labels, score=0.9):
        super().__init__()
        self.labels, self.score, self.passes = torch.tensor(labels), score, 0

    def forward(self, images):
        self.passes += len(images)
        return [self.detect(image) for image in images]

    def detect(self, image):
        kinds = (image[0, 0, ::SIDE] * 255).round().long()
        left = SIDE * (torch.ones_like(kinds).cumsum(0) - 1.0)
        boxes = torch.stack([left, 0 * left, left + SIDE, 0 * left + SIDE], dim=1)
        return {"boxes": boxes, "labels": self.labels[kinds], "scores": 0 * left + self.score}


def tried(model, data):
    detector = mart.as_detector(model)
    name_after_data(detector, data)
    try_guesses(detector, data, order=True)
    return detector


def random_rows(classes, seed=0, pictures=40):
    rng = random.Random(seed)
    weights = [1 / (1 + kind) for kind in range(classes)]
    return [rng.choices(range(classes), weights, k=4) for _ in range(pictures)]


@pytest.mark.parametrize("labels", [[2, 1], [2, 3, 1], [1, 2, 5, 4, 3, 6], [7, 6, 5, 4, 3, 2, 1]])
def test_another_order_is_refused_and_the_order_that_it_names_is_right(labels, tmp_path):
    data = write_rows(tmp_path, random_rows(len(labels)), range(1, len(labels) + 1))
    with pytest.raises(UserError, match=r"model\.class_names=\[") as refused:
        mart.evaluate(Reader(labels), data)
    names = re.search(r"class_names=\[(.*?)\]", str(refused.value))[1].split(",")
    assert mart.evaluate(Reader(labels), data, class_names=names).metrics["test_metrics/map"] == 1


@pytest.mark.parametrize("labels", [[2, 3, 1], [1, 17, 18]])
def test_the_order_is_also_tried_on_plain_data_that_has_names(labels, tmp_path):
    data = Subset(write_rows(tmp_path, random_rows(3, pictures=6), [1, 2, 3]), range(6))
    with pytest.raises(UserError, match=r"class_names=\[") as refused:
        mart.evaluate(Reader(labels), data)
    names = yaml.safe_load(re.search(r"class_names=(\[.*?\])", str(refused.value))[1])
    assert mart.evaluate(Reader(labels), data, class_names=names).metrics["test_metrics/map"] == 1
    assert mart.evaluate(Reader([1, 2, 3]), data).metrics["test_metrics/map"] == 1


def test_plain_data_names_a_head_without_a_background_from_its_label_0(tmp_path):
    class OneStage(Wrapped):
        may_lack_background, class_count = True, 2

    def without_label_0(images):
        (found,) = Reader([0, 1, 2])(images)
        return [{key: values[found["labels"] > 0] for key, values in found.items()}]

    rows = write_rows(tmp_path, [[0, 1, 2]] * 4, [1, 2, 3])
    data = type("Plain", (list,), {"class_names": rows.class_names})(rows)
    with pytest.raises(UserError, match=r"class_names=\[c0,c1,c2\]"):
        mart.evaluate(OneStage(without_label_0), data)


@pytest.mark.parametrize("seed", range(20))
def test_a_weak_detector_is_not_taken_for_one_with_another_order(seed, tmp_path):
    rng = random.Random(seed)
    classes = rng.choice([2, 2, 3, 20])
    data = write_rows(
        tmp_path, random_rows(classes, seed, rng.choice([1, 3, 40])), range(1, classes + 1)
    )

    def guessing(images):
        (found,) = Reader(range(classes), score=0.3)(images)
        return [found | {"labels": [rng.randint(1, classes) for _ in found["labels"]]}]

    tried(guessing, data)
    tried(Reader([rng.randint(1, classes)] * classes, score=0.45), data)
    tried(Reader([1, 1, *range(3, classes + 1)], score=0.45), data)


def test_an_order_is_tried_further_if_the_first_pictures_misname_the_one_class_found(tmp_path):
    data = write_rows(tmp_path, [[0, 1, 1, 1, 1]] * 4 + [[0, 0], [1, 1]] * 5, [1, 2])

    def missing_some(images):
        (found,) = Reader([2, 1], score=0.45)(images)
        first = 1 if len(found["labels"]) == 5 else 0
        return [{key: values[first:] for key, values in found.items()}]

    with pytest.raises(UserError, match=r"class_names=\[c1,c0\]"):
        tried(missing_some, data)


def test_a_yolo_split_without_its_first_class_shifts_no_label(tmp_path):
    annotations = write_rows(tmp_path, [[1, 2]], [0, 1, 2]).annotations
    names = names_for_unnamed_head(replace(annotations, ids_are_ours=True), outputs=4)
    assert names == ["c0", "c1", "c2"]


def test_5000_classes_are_tried_in_a_few_passes(tmp_path):
    data = write_rows(tmp_path, random_rows(4), range(1, 5001))
    right = Reader([1, 2, 3, 4])
    assert len(tried(right, data).class_names) == 5000
    assert right.passes <= 5
    with pytest.raises(UserError, match=r"class_names=\[c1,c0,c2,c3,c4,"):
        tried(Reader([2, 1, 3, 4]), data)


@pytest.mark.parametrize(
    ("ids", "labels", "names"),
    [
        ([1, 17, 18], [1, 17, 18], None),
        ([1, 17, 18], [1, 2, 3], None),
        ([0, 1, 2], [0, 1, 2], None),
        ([0, 1, 2], [1, 2, 3], None),
        ([1, 2, 3], [0, 1, 2], None),
        ([1, 2, 3], [2, 0, 1], ["c1", "c2", "c0"]),
    ],
)
def test_an_onnx_file_s_labels_are_read_as_those_of_weights(ids, labels, names, tmp_path):
    data = write_rows(tmp_path, random_rows(3, pictures=5), ids)
    path = families.export_torchvision(Reader(labels), tmp_path / "m.onnx", [data[0][0]])
    assert mart.evaluate(path, data, class_names=names).metrics["test_metrics/map"] == 1


def test_an_onnx_file_that_counts_from_0_keeps_that_in_its_run(tmp_path):
    data = write_rows(tmp_path / "data", random_rows(3, pictures=5), [1, 2, 3])
    path = families.export_torchvision(Reader([0, 1, 2]), tmp_path / "m.onnx", [data[0][0]])
    given = f"datamodule.test_dataset.annFile={tmp_path}/data/a.json", f"weights={path}"
    results = run(tmp_path / "run", "experiment=custom", "fit=false", *QUICK, *given)
    again = mart.evaluate(mart.load_detector(tmp_path / "run"), data)
    assert results["metrics"]["test_metrics/map"] == again.metrics["test_metrics/map"] == 1


@pytest.fixture
def bare(trained, tmp_path):
    torch.save(checkpoint_of(trained)["state_dict"], tmp_path / "bare.pt")
    return tmp_path / "bare.pt"


@pytest.fixture
def custom(dev):
    data = f"root={dev}/rgb", f"annFile={dev}/kwcoco_annotations.json"
    return "experiment=custom", "fit=false", *QUICK, *(f"datamodule.test_dataset.{d}" for d in data)


def built_from(path, dataset, name="small_faster_rcnn", overridden=(), **settings):
    config = {"model": shipped_model(name) | settings, "fit": False, "defense": {}}
    return build_detector(config, dataset, (path, open_weights(path)), overridden)


def test_a_trained_detector_is_refused_on_a_coco_file_in_another_order(bare, dev, tmp_path):
    path = relabelled(dev, tmp_path / "other.json", (2, "pedestrian"), (1, "vehicle"))
    with pytest.raises(UserError, match=r"class_names=\[pedestrian,vehicle\]"):
        built_from(bare, CocoDetection(dev / "rgb", path), min_size=96, max_size=128)


def test_right_guesses_cost_at_most_five_passes(bare, scenes):
    val = scenes / "carla_over_obj_det" / "val"
    data, passes = CocoDetection(val / "rgb", val / "kwcoco_annotations.json"), []
    with nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: passes.append(module) if isinstance(module, Adapter) else None
    ):
        built_from(bare, data, min_size=96, max_size=128)
    assert 0 < len(passes) <= 5


@pytest.mark.slow
def test_a_far_better_size_is_named(bare, trained, custom, dataset, tmp_path, capsys):
    given = *custom, f"weights={bare}"
    sizes = re.findall(r"model\.m.._size=\d+", refusal(capsys, tmp_path / "no", *given))
    assert sizes == [
        *("model.min_size=512", "model.max_size=853"),
        *("model.min_size=96", "model.max_size=128"),
    ]
    figures = run(tmp_path / "run", *given, *sizes[2:])["metrics"]
    assert figures["test_metrics/map"] == results_of(trained)["metrics"]["test_metrics/map"]
    built_from(bare, dataset, overridden=["model.min_size"])  # a size that was chosen is not tried


class Resizing(Reader):
    """Finds as many cells, with such a score, as `by_size` says for its `min_size`."""

    def __init__(self, by_size):
        super().__init__([1])
        self.by_size = by_size
        self.transform = GeneralizedRCNNTransform(512, 853, [0] * 3, [1] * 3)

    def detect(self, image):
        count, self.score = self.by_size.get(self.transform.min_size[-1], (0, 0))
        return {key: values[:count] for key, values in super().detect(image).items()}


def test_a_size_is_refused_by_its_scores_and_a_weak_detector_s_costs_few_passes(tmp_path):
    data = write_rows(tmp_path, [[0] * 10] * 12, [1])
    # As a detector that was trained on drone pictures, which loses 60% of its mAP at 512.
    detector = mart.as_detector(Resizing({512: (4, 0.55), 256: (7, 0.75), 128: (4, 0.5)}))
    with pytest.raises(UserError, match=r"48 of 120 .*min_size=256 .* 84\."):
        try_guesses(detector, data, order=False, size=True)
    weak = Resizing({512: (0, 0), 256: (1, 0.1)})
    try_guesses(mart.as_detector(weak), data, order=False, size=True)
    assert weak.passes <= 8


def test_a_model_that_was_pickled_whole_keeps_its_settings(detector, custom, dataset, tmp_path):
    model = detector.model.eval()
    model.transform.min_size, model.transform.image_mean = (64, 104), [0.4, 0.4, 0.5]
    model.roi_heads.score_thresh, model.roi_heads.nms_thresh = 0.01, 0.3
    model.roi_heads.detections_per_img, model.rpn._post_nms_top_n["testing"] = 17, 40
    model.rpn.anchor_generator = AnchorGenerator(((12,), (30,), (60,), (99,)), ((0.6, 1, 2),) * 4)
    model.backbone.body.bn1.eps = 0.1
    torch.save({"model": model}, tmp_path / "whole.pt")
    first = run(tmp_path / "run", *custom, f"weights={tmp_path}/whole.pt")
    assert first["metrics"]["test_metrics/map"] > 0
    images = [dataset[0][0]]
    with torch.no_grad():
        for path in (tmp_path / "run", tmp_path / "run" / "checkpoints" / "last.ckpt"):
            found = mart.load_detector(path)(images).detections
            families.assert_same_detections(found, model(images))


@pytest.mark.parametrize("change", ["padding_mode=reflect", "LeakyReLU", "Identity", "has a hook"])
def test_a_pickled_model_that_mart_would_build_otherwise_is_refused(
    change, detector, dataset, tmp_path
):
    body = detector.model.backbone.body
    if change in ("LeakyReLU", "Identity"):
        body.relu = getattr(nn, change)()
    elif change == "has a hook":
        body.register_forward_pre_hook(GaussianBlur(3))
    else:
        body.conv1.padding_mode = "reflect"
    torch.save(detector.model, tmp_path / "whole.pt")
    with pytest.raises(UserError, match=f"{change}.*model=python"):
        built_from(tmp_path / "whole.pt", dataset)


def test_a_copy_of_coco_weights_needs_its_epsilon_where_that_matters(dataset, tmp_path):
    weights = mart.detectors.retinanet(num_classes=91).model.state_dict()

    def build(**settings):
        model = shipped_model("torchvision_retinanet") | {"min_size": 64, "max_size": 64}
        config = {"model": model | settings, "fit": False, "defense": {}}
        start = tmp_path / "coco.pt", Checkpoint(state_dict=weights)
        return build_detector(config, dataset, start, ["model.min_size"]).network

    assert build().backbone.body.bn1.eps == 1e-5
    weights["backbone.body.bn1.running_var"][0] = 1e-5
    with pytest.raises(UserError, match=r"model\.norm_eps=0 "):
        build()
    assert build(norm_eps=0).backbone.body.bn1.eps == 0


@pytest.mark.parametrize(
    ("objects", "overridden", "limit"),
    [(93, [], 100), (300, [], 600), (300, ["model.detections_per_image"], 100)],
)
def test_the_detection_limit_follows_the_data(objects, overridden, limit, trained, tmp_path):
    data = write_rows(tmp_path, [[0] * objects], [1, 2])
    path = trained / "checkpoints" / "last.ckpt"
    built = built_from(path, data, overridden=overridden, class_names=["c0", "c1"])
    assert built.detector.detection_limit == limit


@pytest.mark.slow
def test_adversarial_training_lets_all_layers_learn(demo, tmp_path):
    short = "trainer.max_steps=1", "test=false", "datamodule.ims_per_batch=1"
    given = *demo, *short, "model.training_metrics=false"
    run(tmp_path / "plain", *given, "model.trainable_backbone_layers=3")
    stem = "backbone.body.conv1.weight"

    def stem_learns(name, *overrides):
        run(tmp_path / name, *overrides)
        before, after = (checkpoint_of(tmp_path / each)["state_dict"] for each in ("plain", name))
        return not torch.equal(before[stem], after[stem])

    harden = *given, f"weights={tmp_path}/plain", "train_attack=fgsm"
    assert stem_learns("all", *harden)
    assert not stem_learns("chosen", *harden, "model.trainable_backbone_layers=3")
    assert not stem_learns("resumed", f"resume={tmp_path}/chosen", "trainer.max_steps=2")
    later = f"resume={tmp_path}/plain", "trainer.max_steps=3", "train_attack=fgsm"
    assert stem_learns("later", *later)
