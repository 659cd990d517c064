"""Modules and functions that show only their detections are attacked by those."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import batched_nms, box_convert

import mart
from mart import attacks
from mart.detectors import BitDepth, ClassMap, Defended, Jpeg, as_detector
from mart.errors import MartWarning, UserError
from mart.runtime.freezing import frozen
from mart.types import candidates_of
from tests import families
from tests.helpers import refusal, results_of, run
from tests.tiny import CLASSES, Tiny, picture, write_pictures

DATA = [picture(number) for number in range(1, 4)]


class Deployed(torch.nn.Module):
    """`Tiny` with a threshold and NMS in plain torch. Subclasses write the same in other ways."""

    def __init__(self, threshold=0.05):
        super().__init__()
        self.tiny, self.threshold = Tiny(), threshold

    def forward(self, images):
        return [self.choose(*self.predict(image)) for image in images]

    def predict(self, image):
        (found,) = self.tiny.candidates([image])
        return found.boxes[:, 0].clone(), found.scores

    def choose(self, boxes, scores):
        scores, classes = scores.max(dim=1)
        kept = batched_nms(boxes, scores, classes, 0.5)
        kept = kept[scores[kept] > self.threshold]
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": classes[kept] + 1}


class UnderNoGrad(Deployed):
    @torch.no_grad()
    def forward(self, images):
        return super().forward(images)


class InInferenceMode(Deployed):
    """It also keeps a tensor from its first pass, as a YOLO keeps its anchors."""

    gain = None

    @torch.inference_mode()
    def predict(self, image):
        if self.gain is None:
            self.gain = torch.ones(4)
        boxes, scores = super().predict(image)
        return boxes * self.gain, scores


class WithAScript(Deployed):
    """TorchScript asks for the mode by itself, as a custom `autograd.Function` does."""

    def __init__(self):
        super().__init__()
        self.script = torch.jit.trace(lambda scores: 2 * scores, torch.ones(12, 2))

    @torch.inference_mode()
    def predict(self, image):
        boxes, scores = super().predict(image)
        return boxes, self.script(scores) / 2


class Detaching(Deployed):
    def predict(self, image):
        boxes, scores = super().predict(image)
        return boxes.data, scores.detach().cpu()


class DetachingOnlyBoxes(Deployed):
    def predict(self, image):
        boxes, scores = super().predict(image)
        return boxes.detach(), scores


class InPlace(Deployed):
    def predict(self, image):
        boxes, scores = super().predict(image)
        scores *= 2
        for corner in boxes.split(2, dim=1):
            corner += 3
        for box in boxes:
            box -= 3
        return boxes, scores.div_(2)


class Rounding(Deployed):
    def predict(self, image):
        boxes, scores = super().predict(image)
        return (boxes * 2**30).round() / 2**30, torch.round(scores, decimals=12)


class Logging(Deployed):
    def predict(self, image):
        boxes, scores = super().predict(image)
        assert np.asarray(image).max() + scores.numpy().max() <= 2
        return boxes, scores


class OnABatch(Deployed):
    def forward(self, batch):
        for image in batch.flip(1):
            image *= 1
        return super().forward(batch)


class OnlyOnABatch(Deployed):
    """It checks its input, and gives one dict for the whole batch."""

    def forward(self, batch):
        assert torch.is_tensor(batch)
        (found,) = super().forward(batch)
        return {key: each[None] for key, each in found.items()}


class DetachingInOtherWays(Deployed):
    @torch.no_grad()
    def predict(self, image):
        boxes, scores = super().predict(image.requires_grad_(False))
        return torch.detach((boxes * 2**30).round_().floor() / 2**30), scores.detach_()


class Copying(Deployed):
    @torch.no_grad()
    def choose(self, boxes, scores):
        scores = torch.mul(scores, 1, out=torch.empty_like(scores))
        found = copy.deepcopy(super().choose(boxes, scores))
        rows = [[*box, 0] for box in found["boxes"]]
        return found | {"boxes": torch.tensor(rows)[:, :4], "scores": torch.tensor(found["scores"])}


class Fusing(Deployed):
    """Weighted box fusion, which divides 0 by 0 in the rows that it drops."""

    def choose(self, boxes, scores):
        weights = (scores * (scores > self.threshold)).amax(dim=1, keepdim=True)
        fused, is_kept = weights * boxes / weights, weights[:, 0] > 0
        return super().choose(fused[is_kept], scores[is_kept])


class Remembering(Deployed):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(12, 6), persistent=False)
        self.log = []

    @torch.no_grad()
    def predict(self, image):
        self.rows[:, :4], self.rows[:, 4:] = super().predict(image)
        self.log.append(self.rows.max())
        return self.rows[:, :4].double(), self.rows[:, 4:].double()


class Compiled(Deployed):
    def predict(self, image):
        return torch.compile(Detaching.predict, backend="eager")(Detaching(), image)


class WithCandidates(Deployed):
    def candidates(self, images):
        return self.tiny.candidates(images)


class InNumPy(Deployed):
    def forward(self, images):
        found = super().forward(images)
        return [{key: each[key].detach().numpy() for key in each} for each in found]


def as_function(kind=Deployed):
    model = kind()
    return lambda images: copy.copy(model(images))


def gradient_of(detector, image):
    pixels = image.clone().requires_grad_()
    with frozen(detector):
        (found,) = candidates_of(detector, [pixels])
    return torch.autograd.grad(weighed(found), pixels)[0]


def weighed(found):
    return (found.scores * (1 + found.boxes.sum(dim=2) / 100)).sum()


def left_by(attack, model, data=DATA, **options):
    results = mart.evaluate(model, data, {"attack": attack}, **options)
    return results.metrics["test_metrics/attack/map"], results


def checks_of(results):
    return results.content["attacks"]["attack"]["checks"]


@pytest.mark.parametrize("form", [lambda kind: kind(), as_function], ids=["module", "function"])
@pytest.mark.parametrize(
    "kind",
    [
        UnderNoGrad,
        InInferenceMode,
        WithAScript,
        Detaching,
        DetachingOnlyBoxes,
        InPlace,
        Rounding,
        Logging,
        OnABatch,
        OnlyOnABatch,
        DetachingInOtherWays,
        Copying,
        Fusing,
        Remembering,
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
def test_code_that_was_written_to_detect_gives_the_plain_codes_gradient(kind, form):
    image = DATA[0][0]
    expected = gradient_of(as_detector(Deployed()), image)
    assert expected.any()
    torch.testing.assert_close(gradient_of(as_detector(form(kind)), image), expected)
    assert not torch.is_inference_mode_enabled()


@pytest.mark.slow
def test_a_compiled_part_gives_its_gradient():
    image = DATA[0][0]
    expected = gradient_of(as_detector(Deployed()), image)
    torch.testing.assert_close(gradient_of(as_detector(Compiled()), image), expected)


def test_a_module_that_takes_a_batch_gets_pictures_of_any_size():
    data = [picture(1), picture(2, width=48)]
    found = mart.evaluate(OnABatch(), data, batch_size=2).metrics
    assert found["test_metrics/map"] == mart.evaluate(Deployed(), data).metrics["test_metrics/map"]


def test_a_function_for_a_single_picture_is_told_how_it_is_called():
    def detect(image):
        return Deployed()([image.reshape(3, 24, 32)])[0]

    with pytest.raises(UserError, match=r"has no attribute 'reshape'.*take a list of images"):
        mart.evaluate(detect, DATA)


def test_a_straight_through_estimator_of_the_users_keeps_its_gradient():
    def floored(images):
        return Deployed()([each + ((each * 255).floor() / 255 - each).detach() for each in images])

    image = DATA[0][0] + 0.25 / 255
    expected = gradient_of(as_detector(Deployed()), DATA[0][0])
    torch.testing.assert_close(gradient_of(as_detector(floored), image), expected)


def test_standard_follows_the_detections_as_far_as_written_candidates_lead():
    attack = attacks.standard(eps=6, max_gradients=20)
    left, results = left_by(attack, UnderNoGrad())
    assert left <= left_by(attack, WithCandidates())[0] + 0.02
    assert left < results.metrics["test_metrics/map"] - 0.3
    assert checks_of(results)["queries"] == 0
    assert results.content["probe"]["gradient"] == "sound"
    assert "attacks follow the gradient of those" in " ".join(repr(results).split())
    assert results.warnings == []


@pytest.mark.parametrize(
    "attack",
    [
        attacks.fgsm(eps=12),
        attacks.mask(steps=5),
        attacks.patch(steps=10),
        *(
            attacks.pgd(eps=12, steps=5, objective=name)
            for name in ("loss", "vanish", "fabricate", "mislabel", "outrank", "erode")
        ),
    ],
)
def test_each_gradient_attack_moves_its_objective(attack):
    # With no threshold, since a cell of `Tiny` sees nothing of a mask beside it.
    _, results = left_by(attack, Deployed(threshold=0), DATA[:2])
    assert checks_of(results)["gradients"] == 2 * attack.needs.gradients
    assert checks_of(results)["dead_gradient_images"] == []
    progress = results.content["attacks"]["attack"]["progress"]
    if len(progress) > 1:
        assert max(progress[1:]) > progress[0]
    else:
        assert results.metrics["test_metrics/attack/map"] < results.metrics["test_metrics/map"]


def test_a_universal_patch_is_fitted_on_a_function():
    attack = attacks.universal_patch(size=0.5, resolution=8, steps=4)
    batches = [([image], [target]) for image, target in DATA + DATA]
    stats = attack.fit(as_detector(as_function()), batches, device=torch.device("cpu"))
    assert (len(stats.values), stats.dead_gradients) == (4, 0)


def test_a_function_serves_as_a_surrogate():
    attack = attacks.transfer(surrogate=as_function(), eps=12, steps=6)
    left, results = left_by(attack, InNumPy())
    assert left < results.metrics["test_metrics/map"] - 0.2


@pytest.mark.parametrize("objective", ["loss", "erode"])
def test_a_function_without_names_may_miss_a_class_of_the_truth(objective):
    def only_red(images):
        found = Deployed()(images)
        return [{key: each[key][each["labels"] == 1] for key in each} for each in found]

    left, results = left_by(attacks.pgd(eps=12, steps=5, objective=objective), only_red)
    assert left < results.metrics["test_metrics/map"]


@pytest.mark.parametrize("attack", [attacks.standard(eps=40), attacks.pgd(eps=40, steps=5)])
def test_pictures_without_a_detection_are_no_sign_of_a_bad_gradient(attack):
    blank = [(torch.full((3, 24, 32), 0.4), {**DATA[0][1], "image_id": -n}) for n in (1, 2, 3)]
    model = Deployed(threshold=0.5)
    assert not len(model([blank[0][0]])[0]["scores"])
    left, results = left_by(attack, model, blank + DATA)
    assert left == 0 < results.metrics["test_metrics/map"]
    assert results.content["probe"]["gradient"] == "sound"
    assert results.content["probe"]["logit_scale"] == 1
    assert results.content["probe"]["agreement"] is not None  # from a later picture
    assert checks_of(results)["dead_gradient_images"] == []


def test_a_late_first_detection_shows_in_time_that_there_is_no_gradient(tmp_path):
    blank = [(torch.full((3, 24, 32), 0.4), {**DATA[0][1], "image_id": -n}) for n in range(1, 50)]
    with pytest.raises(UserError, match="carry no gradient"):
        left_by(attacks.pgd(eps=1), InNumPy(0.5), blank + DATA[:1], output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_gradient_that_was_never_tried_is_not_called_sound():
    with pytest.warns(MartWarning):
        _, results = left_by(attacks.pgd(eps=2, steps=1), Deployed(threshold=1))
    assert "could not try the gradient" in " ".join(repr(results).split())


def test_a_zero_gradient_beside_detections_is_still_counted():
    def flat(images):
        return Deployed()([0 * each + DATA[0][0] for each in images])

    with pytest.warns(MartWarning):
        _, results = left_by(attacks.pgd(eps=4, steps=2), flat, DATA[:1])
    assert checks_of(results)["dead_gradient_images"] == [1]


@pytest.mark.parametrize(
    "prepare",
    [
        BitDepth(6),
        lambda colours: (colours * 63).round() / 63,
        lambda colours: (colours * 255).round().byte() / 255,
        lambda colours: torch.from_numpy(colours.numpy().copy()),
    ],
    ids=["ours", "rounding", "bytes", "numpy"],
)
def test_a_picture_that_is_rounded_or_leaves_torch_has_a_hidden_gradient(prepare):
    model = Deployed()
    attack = attacks.standard(eps=8, max_gradients=10)
    left, results = left_by(attack, lambda images: model([prepare(each) for each in images]))
    assert results.content["probe"]["gradient"] == "hidden"
    assert left < results.metrics["test_metrics/map"] - 0.3


@pytest.mark.parametrize(
    "in_front",
    [
        lambda model: Defended(model, Jpeg(100)),
        lambda model: ClassMap(as_detector(model, class_names=CLASSES), {"red": ["red"]}),
    ],
    ids=["defence", "class map"],
)
def test_what_stands_in_front_passes_on_whether_there_is_a_gradient(in_front):
    attack = attacks.standard(eps=12, max_gradients=10)
    left, results = left_by(attack, in_front(as_function()))
    assert left < results.metrics["test_metrics/map"] - 0.3
    assert checks_of(results)["queries"] == 0
    with pytest.raises(UserError, match="carry no gradient"):
        left_by(attacks.pgd(eps=2), in_front(InNumPy()))


def test_without_a_gradient_each_message_says_how_to_get_one(tmp_path):
    advice = "as torch tensors from end to end"
    with pytest.raises(UserError, match=advice):
        left_by(attacks.pgd(eps=2), InNumPy(), output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match=advice):
        attacks.patch()(as_detector(InNumPy()), *zip(*DATA, strict=True))
    with pytest.raises(UserError, match=advice):
        left_by(attacks.transfer(surrogate=InNumPy(), eps=2), Deployed())
    with pytest.warns(MartWarning, match=advice):
        _, results = left_by(attacks.standard(eps=40), InNumPy(), DATA[:1])
    assert results.content["probe"]["gradient"] == "absent"
    assert checks_of(results)["queries"] > 0


def test_a_gradient_that_fails_is_named():
    def by_distinct_values(images):
        return Deployed()([each + 0 * each.unique().sum() for each in images])

    with pytest.warns(MartWarning, match="unique"), pytest.raises(UserError, match="no gradient"):
        left_by(attacks.pgd(eps=2), by_distinct_values)


def test_boxes_of_whole_numbers_are_named():
    def in_whole_pixels(images):
        return [each | {"boxes": each["boxes"].int()} for each in Deployed()(images)]

    with pytest.warns(MartWarning, match="its boxes don't"):
        left, results = left_by(attacks.standard(eps=20, max_gradients=10), in_whole_pixels)
    assert left < results.metrics["test_metrics/map"]


def test_scores_that_leave_torch_are_named():
    def with_plain_scores(images):
        return [each | {"scores": each["scores"].tolist()} for each in Deployed()(images)]

    with pytest.warns(MartWarning, match="its scores don't"):
        gradient_of(as_detector(with_plain_scores), DATA[0][0])


def test_no_graph_stays_on_what_the_model_keeps():
    model = Remembering()
    assert gradient_of(as_detector(model), DATA[0][0]).any()
    assert not any(each.requires_grad for each in (model.rows, *model.log))


def test_a_control_asks_for_no_gradient():
    def detect(images):
        assert not any(each.requires_grad for each in images)
        return Deployed()(images)

    _, results = left_by(attacks.noise(eps=8), detect)
    assert results.warnings == []


def test_the_model_is_left_as_it_was_and_batches_change_nothing():
    model, attack = InPlace().train(), attacks.standard(eps=6, max_gradients=10)
    before = copy.deepcopy(model.state_dict())
    alone, together = (
        attack(as_detector(model), *zip(*DATA, strict=True), batch_size=size) for size in (1, 3)
    )
    assert all(map(torch.equal, alone, together))
    assert not alone[0].equal(DATA[0][0])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert [(each.requires_grad, each.grad) for each in model.parameters()] == [(True, None)]


@pytest.mark.slow
def test_the_command_attacks_such_a_module_but_does_not_train_it(tmp_path, capsys):
    root, annotations = write_pictures(tmp_path / "data", [1, 2])
    common = ["experiment=custom", "model=python", "model.factory=tests.test_deployed.UnderNoGrad"]
    for split in ("train", "test"):
        common += [f"datamodule.{split}_dataset.root={root}"]
        common += [f"datamodule.{split}_dataset.annFile={annotations}"]
    run(tmp_path / "run", *common, "fit=false", "attack=pgd", "attack.pgd.steps=5")
    metrics = results_of(tmp_path / "run")["metrics"]
    assert metrics["test_metrics/pgd/map"] < metrics["test_metrics/map"] - 0.2
    message = refusal(capsys, tmp_path / "fit", *common, "datamodule.keep_overlap=true")
    assert "no training losses" in message


def mirrored(detect):
    def flipped(images):
        found = [dict(each) for each in detect([each.flip(-1) for each in images])]
        for each, image in zip(found, images, strict=True):
            left, top, right, bottom = each["boxes"].unbind(1)
            width = image.shape[-1]
            each["boxes"] = torch.stack([width - right, top, width - left, bottom], dim=1)
        return found

    return flipped


@pytest.mark.slow
def test_our_faster_rcnn_inside_a_function_has_the_stock_models_gradient(detector, dataset):
    image = dataset[0][0]
    detector.eval()
    stock = gradient_of(as_detector(mirrored(detector.model)), image)
    ours = gradient_of(as_detector(mirrored(lambda images: detector(images).detections)), image)
    assert F.cosine_similarity(stock.flatten(), ours.flatten(), dim=0) > 0.999


# The libraries' own networks, inside code that flips the picture and the boxes.


def around_torchvision(arch):
    return families.torchvision_model(arch).double()


def around_yolo(name):
    network = families.yolo_model(name).double()

    @torch.inference_mode()
    def detect(images):
        found = []
        for rows in network(torch.stack(images))[0]:
            if network.model[-1].end2end:
                boxes, scores, classes = rows[:, :4], rows[:, 4], rows[:, 5].long()
            else:
                boxes = box_convert(rows[:4].T, "cxcywh", "xyxy")
                scores, classes = rows[4:].max(dim=0)
            found.append({"boxes": boxes, "scores": scores, "labels": classes + 1})
        return found

    return detect


def around_transformers(kind):
    network, processor = families.transformers_model(kind)
    network.double()

    @torch.no_grad()
    def detect(images):
        sizes = [tuple(each.shape[1:]) for each in images]
        found = processor.post_process_object_detection(network(torch.stack(images)), 0, sizes)
        return [each | {"labels": each["labels"] + 1} for each in found]

    return detect


def around_ours(build, name):
    network = build(name)
    adapter = as_detector(network[0] if isinstance(network, tuple) else network).double()
    return lambda images: list(adapter(images).detections)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda: around_torchvision("retinanet_resnet50_fpn"),
        lambda: around_yolo("yolov8n"),
        lambda: around_yolo("yolo26n"),
        lambda: around_transformers("detr"),
        lambda: around_transformers("rt_detr"),
        lambda: around_ours(families.torchvision_model, "retinanet_resnet50_fpn"),
        lambda: around_ours(families.yolo_model, "yolov8n"),
        lambda: around_ours(families.transformers_model, "rt_detr"),
    ],
    ids=["retinanet", "v8", "26", "detr", "rt_detr", "our retinanet", "our v8", "our rt_detr"],
)
def test_the_gradient_through_a_librarys_network_agrees_with_finite_differences(build):
    inner, seen = build(), []

    def flipped(images):
        found = inner([each.flip(-1) for each in images])
        seen[:] = [{key: each[key][each["labels"] > 0] for key in each} for each in found]
        for each in seen:
            each["boxes"][:, [0, 2]] = images[0].shape[-1] - each["boxes"][:, [2, 0]]
        return seen

    def value(image):
        """In float64, which the adapter's float32 would round away."""
        (found,) = flipped([image])
        return (found["scores"] * (1 + found["boxes"].sum(dim=1) / 100)).sum()

    image = families.pictures(1)[0].double()
    gradient = gradient_of(as_detector(flipped), image)
    for step in 1e-7 * torch.randn(2, *image.shape, generator=torch.manual_seed(0)).double():
        with torch.no_grad():
            measured = (value(image + step) - value(image - step)) / 2
        assert abs(measured - (gradient * step).sum()) < 2e-2 * gradient.norm() * 1e-7
