"""A wrapper that only passes calls on stands for its model, and no other wrapper does."""

import copy
import random
import time
from functools import partial, wraps

import numpy as np
import pytest
import torch
from pytorch_lightning import LightningModule, Trainer
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torchmetrics import MeanMetric

import mart
from mart.assembly.networks import with_weights
from mart.detectors import Defended, as_detector
from mart.detectors.adapters.any_module import Wrapped
from mart.detectors.adapters.torchvision import base, two_stage
from mart.errors import MartWarning, UserError
from mart.storage.checkpoints import load_checkpoint
from tests import families, tiny
from tests.helpers import checkpoint_of, run

NAMES = ["pedestrian", "vehicle"]


class Holder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images)


class Trainable(Holder):
    def forward(self, images, targets=None, *, detect=True):
        return self.model(images, targets, detect=detect)


class Lit(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.teacher, self.model, self.metric = copy.deepcopy(model), model, MeanMetric()
        self.rng = np.random.default_rng(0)

    def forward(self, images, targets=None):
        return self.model(images, targets)

    def training_step(self, batch, _index):
        return sum(self(*batch).values()) * self.rng.random()


class LitWithoutForward(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.metric = model, MeanMetric()


class Service:
    def __init__(self, model):
        self.model = model

    def __call__(self, images):
        return self.model(images)


def holder(forward, base=Holder, **attributes):
    """Give a function that puts a model into a module with this `forward`."""

    def wrap(model):
        wrapper = type("Wrapper", (base,), {"forward": forward})(model)
        vars(wrapper).update(copy.deepcopy(attributes))
        return wrapper

    return wrap


def by_mode(self, images, targets):
    if self.training and targets is None:
        raise ValueError("Training needs targets.")
    if self.training:
        return self.model(images, targets)
    self.model.eval()
    return self.model(images)


def by_targets(self, images, targets=None):
    if isinstance(images, torch.Tensor):
        images = list(images)
    if targets is not None:
        return self.model.train()(images, targets)
    with torch.set_grad_enabled(False):
        return self.model.eval()(images)


@torch.no_grad()
def moved(self, images):
    device = next(self.parameters()).device
    found = self.model([image.to(device).float() for image in images])
    return [{key: values.detach().cpu() for key, values in each.items()} for each in found]


def moved_with_targets(self, images, targets=None):
    if targets is not None:
        targets = [{key: values.to(self.device) for key, values in t.items()} for t in targets]
    with torch.inference_mode():
        return self.model([image.to(self.device) for image in images], targets=targets)


def compiled_in_place(model):
    model.compile()
    return model


def with_compiled_backbone(model):
    model.backbone = torch.compile(model.backbone)
    return model


def with_compiled_forward(model):
    model.forward = torch.compile(model.forward)
    return model


ANY_MODEL = {
    "DataParallel": nn.DataParallel,
    "compile": torch.compile,
    "AveragedModel": AveragedModel,
    "Lightning": Lit,
    "holder": Holder,
    "Sequential": nn.Sequential,
    "any arguments": holder(lambda self, *args, **kwargs: self.model(*args, **kwargs), Lit),
    "list": holder(lambda self, images: self.model(list(images))),
    "its forward": holder(lambda self, images: self.model.forward(images)),
    "by mode": holder(by_mode, Lit),
    "by targets": holder(by_targets, Lit),
    "stacked": lambda model: torch.compile(Lit(nn.DataParallel(Holder(torch.compile(model))))),
    "compiled holder": lambda model: compiled_in_place(Holder(model)),
    "compiled method": lambda model: with_compiled_forward(Holder(model)),
    "method": lambda model: model.forward,
    "partial": lambda model: partial(model, targets=None),
    "lambda": lambda model: lambda images: model(images),
    "object": Service,
}
PASS_THROUGH = ANY_MODEL | {
    "in place": compiled_in_place,
    "backbone": with_compiled_backbone,
    "forward": with_compiled_forward,
    "backbone in a wrapper": lambda model: nn.DataParallel(with_compiled_backbone(model)),
    "moved": holder(moved),
    "one by one": holder(lambda self, images: [self.model([each])[0] for each in images]),
    "moved with targets": holder(moved_with_targets, Lit),
    "adapter": lambda model: Holder(as_detector(model)),
    "compiled function": lambda model: torch.compile(lambda images: model(images)),
}


def only_large(self, images):
    return self.model([each[:, ::2, ::2] if each.shape[1] > 4000 else each for each in images])


def only_tensors(self, images):
    return self.model([each.flip(2) if type(each) is torch.Tensor else each for each in images])


def filtered(self, images):
    return [{k: v[each["scores"] > 0] for k, v in each.items()} for each in self.model(images)]


def in_place(self, images):
    for image in images:
        image.clamp_(0, 0.999)
    return self.model(images)


def swallowed(self, images):
    try:
        images = [image.flip(2) for image in images]
    except:  # noqa: E722
        images = list(images)
    return self.model(images)


def sometimes(draw, **attributes):
    return holder(lambda self, x: self.model(x[::-1] if draw(self) < 0 else x), **attributes)


def other_threshold(self, images):
    before, self.model.roi_heads.score_thresh = self.model.roi_heads.score_thresh, 0.5
    found = self.model([image.contiguous() for image in images])
    self.model.roi_heads.score_thresh = before
    return found


def other_box_weights(self, images):
    coder = self.model.roi_heads.box_coder
    before, coder.weights = coder.weights, (1, 1, 1, 1)
    found = self.model(images)
    coder.weights = before
    return found


def fewer_proposals(self, images):
    self.model.rpn._post_nms_top_n["testing"] = 3
    return self.model(images)


def remembering(self, images):
    self.seen.append(len(images))
    return self.model(images)


def in_bfloat16(self, images):
    with torch.autocast("cpu"):
        return self.model(images)


def with_live_norms(self, images):
    self.model.backbone.train()
    return self.model(images)


def by_masks(self, images):
    return [{} if "masks" in each else each for each in self.model(images)]


def augmenting(self, images, targets=None, *, detect=True):
    if self.training:
        images = [image.flip(0) for image in images]
    return self.model(images, targets, detect=detect)


def by_device(self, images):
    return self.model([each.half() if each.device == "cuda" else each for each in images])


def by_class(self, images):
    return self.model(images[::-1] if self.model.__class__.__name__ == "FCOS" else images)


def counting(self, images):
    self.counts[0] += 1
    return self.model(images)


def around_compiled_forward(model):
    compiled = torch.compile(model.forward)
    model.forward = wraps(compiled)(lambda images: compiled(images)[::-1])
    return model


class Switching(Holder):
    def train(self, mode=True):
        self.model.roi_heads.score_thresh = 0 if mode else 0.5
        return super().train(mode)


def hooked(wrap, register):
    def build(model):
        wrapper = wrap(model)
        getattr(wrapper, register)(lambda *_: None)
        return wrapper

    return build


class ScalingParallel(nn.DataParallel):
    def forward(self, images):
        return super().forward([image * 1 for image in images])


DOING_MORE = {
    **{
        forward.__name__: holder(forward, seen=[], counts=np.zeros(1))
        for forward in (
            *(only_large, only_tensors, filtered, in_place, swallowed, other_threshold),
            *(other_box_weights, fewer_proposals, remembering, in_bfloat16, with_live_norms),
            *(by_masks, augmenting, by_device, by_class, counting),
        )
    },
    "half": holder(lambda self, images: self.model([each.to(torch.half) for each in images])),
    "first few": holder(lambda self, images: self.model(images[:64])),
    "autocast": holder(torch.autocast("cpu")(Holder.forward)),
    "a switch": holder(lambda self, x: self.model(x[::-1] if self.flips else x), flips=False),
    "an option": holder(lambda self, images, augment=True: self.model(images, augment)),
    "its own train": Switching,
    "sets training": holder(lambda self, images: self.model.train()(images)),
    "asks for a type": holder(
        lambda self, images: self.model(
            [each / 2 if isinstance(each, torch.Tensor) else each for each in images]
        )
    ),
    "a model in training": lambda model: model.train() and (lambda images: model(images)),
    "nested": holder(lambda self, images: [self.model(images)]),
    "twice": holder(lambda self, images: self.model(images) and self.model(images)),
    "two models": holder(lambda self, x: (self.model if len(x) > 1 else self.teacher)(x), Lit),
    "random": sometimes(lambda self: random.random()),
    "numpy": sometimes(lambda self: np.random.rand()),
    "torch": sometimes(lambda self: torch.rand(())),
    "own generator": sometimes(lambda self: self.rng.random(), rng=np.random.default_rng(0)),
    "own Random": sometimes(lambda self: self.rng.random(), rng=random.Random(0)),
    "fresh generator": sometimes(lambda self: np.random.default_rng().random()),
    "fresh Random": sometimes(lambda self: random.Random().random()),
    "counter": sometimes(lambda self: next(self.calls), calls=iter(range(10**6))),
    "clock": sometimes(lambda self: time.time()),
    "hook": hooked(Holder, "register_forward_hook"),
    "backward hook": hooked(Holder, "register_full_backward_hook"),
    "hook on DataParallel": hooked(nn.DataParallel, "register_forward_pre_hook"),
    "past a hook": lambda model: hooked(lambda m: m, "register_forward_hook")(model).forward,
    "subclass": ScalingParallel,
}


@pytest.fixture
def model(detector):
    return detector.model.eval()


def attributes_of(wrapper):
    modules = wrapper.modules() if isinstance(wrapper, nn.Module) else ()
    return [
        {name: (id(value), len(value) if isinstance(value, list) else None) for name, value in own}
        for own in (vars(module).items() for module in modules)
    ]


@pytest.mark.parametrize("name", PASS_THROUGH)
def test_a_wrapper_that_passes_calls_on_gives_its_model_s_adapter(name, model):
    bare = as_detector(copy.deepcopy(model))
    wrapper = PASS_THROUGH[name](model)
    before = attributes_of(wrapper), attributes_of(model)
    detector = as_detector(wrapper)
    assert type(detector) is type(bare)
    assert detector.fingerprint() == bare.fingerprint()
    assert not detector.alterations()
    assert (attributes_of(wrapper), attributes_of(model)) == before


@pytest.mark.parametrize("name", DOING_MORE)
def test_a_wrapper_that_may_do_more_runs_as_it_is(name, model):
    wrapper = DOING_MORE[name](model)
    settings = model.rpn._post_nms_top_n, vars(model.roi_heads.box_coder)
    before = attributes_of(wrapper), copy.deepcopy(settings), random.getstate()
    detector = as_detector(wrapper)
    assert type(detector) is Wrapped
    assert detector.detector == wrapper
    assert (attributes_of(wrapper), settings, random.getstate()) == before
    assert not any(getattr(wrapper, "counts", ()))


def test_a_decorator_around_a_compiled_forward_stays(model):
    (found,) = as_detector(around_compiled_forward(model)).alterations()
    assert found.what == "a replaced forward"


def attacked_by_fast_paths(model, data, folder, monkeypatch):
    """Give the figures, the attacked pictures' files and the number of calls of each fast path."""
    calls = {"folded_features": 0, "LeanHeads": 0}

    def counted(name, original, *arguments):
        calls[name] += 1
        return original(*arguments)

    chosen = {
        "pgd": mart.attacks.pgd(eps=8, steps=2, objective="loss"),
        "erode": mart.attacks.pgd(eps=8, steps=2, objective="erode"),
    }
    with monkeypatch.context() as patch:
        for owner, name in zip((base, two_stage), calls, strict=True):
            patch.setattr(owner, name, partial(counted, name, getattr(owner, name)))
        results = mart.evaluate(model, data, chosen, class_names=NAMES, output_dir=folder)
    figures = {key: value for key, value in results.metrics.items() if key.endswith("/map")}
    pictures = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.png")}
    return figures, pictures, calls


@pytest.mark.slow
def test_a_wrapped_model_takes_the_fast_paths_and_gives_the_bare_model_s_pixels(
    model, dataset, tmp_path, monkeypatch
):
    data = [dataset[0]]
    bare = attacked_by_fast_paths(model, data, tmp_path / "bare", monkeypatch)
    figures, pictures, calls = bare
    assert figures["test_metrics/pgd/map"] < figures["test_metrics/map"]
    assert pictures
    assert min(calls.values()) >= 4
    for name in ("stacked", "in place", "backbone"):
        wrapper = PASS_THROUGH[name](copy.deepcopy(model).train())
        assert attacked_by_fast_paths(wrapper, data, tmp_path / name, monkeypatch) == bare, name


OTHER_MODELS = {
    "yolo": lambda: families.yolo_model("yolov8n"),
    "detr": lambda: families.transformers_model("detr")[0],
    "own class": tiny.Tiny,
    "adapter": lambda: as_detector(tiny.Tiny()),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHER_MODELS)
def test_models_of_every_family_are_found(family):
    model = OTHER_MODELS[family]().eval()
    bare = as_detector(model)
    for name, wrap in ANY_MODEL.items():
        detector = as_detector(wrap(model))
        assert (type(detector), detector.gives) == (type(bare), bare.gives), name
        assert detector.fingerprint() == bare.fingerprint(), name


def test_a_wrapper_that_asks_for_the_type_of_an_unknown_output_runs_as_it_is():
    def forward(self, images):
        found = self.model(images)
        return found[0] if isinstance(found, tuple) else found

    wrapper = holder(forward)(tiny.Tiny())
    assert as_detector(wrapper).detector is wrapper


def test_a_wrapper_with_losses_of_its_own_keeps_them():
    def forward(self, images, targets=None, *, detect=True):
        output = self.model(images, targets, detect=detect)
        if targets is not None:
            output.losses = {name: 2 * loss for name, loss in output.losses.items()}
        return output

    model = tiny.Tiny()
    assert as_detector(Trainable(model)).network is model
    assert as_detector(holder(forward)(model)).network is not model


def test_distributed_data_parallel_is_seen_through(model):
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model)
        assert as_detector(parallel).network is as_detector(Holder(parallel)).network is model
    finally:
        torch.distributed.destroy_process_group()


class Fitted(LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.metric, self.class_names = tiny.Tiny(), MeanMetric(), tiny.CLASSES

    def forward(self, images):
        return self.model(images)

    def training_step(self, batch, _index):
        loss = self.model.weight.sum()
        self.log("loss", self.metric(loss.detach()))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


class FittedFlipper(Fitted):
    def forward(self, images):
        return self.model([each.flip(0) for each in images])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flips", [False, True])
def test_a_module_that_a_trainer_has_fitted_is_scored(flips):
    wrapper = FittedFlipper() if flips else Fitted()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_steps=1, accelerator="cpu", **quiet)
    trainer.fit(wrapper, torch.utils.data.DataLoader([0]))
    assert as_detector(wrapper).network is (wrapper if flips else wrapper.model)
    image, target = tiny.picture(0)
    wrapped = mart.evaluate(wrapper, [(image, target)])
    bare = mart.evaluate(wrapper.model, [(image.flip(0) if flips else image, target)])
    assert wrapped.metrics["test_metrics/map"] == bare.metrics["test_metrics/map"] > 0


def test_a_module_without_forward_stands_for_its_only_model(model):
    wrapper = LitWithoutForward(model)
    with pytest.warns(MartWarning, match=r"no forward, so its \.model"):
        assert as_detector(wrapper).network is model
    wrapper.blur = nn.AvgPool2d(3, 1, 1)
    with pytest.raises(UserError, match=r"no forward.* model, blur"):
        as_detector(wrapper)
    predictor = type("Predictor", (LitWithoutForward,), {"predict_step": filtered})(model)
    with pytest.raises(UserError, match="no forward"):
        as_detector(predictor)


def test_the_outermost_class_names_count(detector):
    named = holder(Holder.forward, class_names=["a", "b"])(detector)
    assert as_detector(torch.compile(named)).class_names == ["a", "b"]
    assert as_detector(named, class_names=["c", "d"]).class_names == ["c", "d"]
    assert detector.class_names is None


def test_a_hook_on_the_model_inside_still_acts(model):
    model.register_forward_hook(lambda _model, _images, found: found[::-1])
    (found,) = as_detector(nn.DataParallel(Holder(model))).alterations()
    assert found.what == "a forward hook"


def test_an_adapted_module_with_a_compiled_part_runs_in_eval_mode():
    def forward(self, images):
        assert not self.training
        return self.model(images).detections

    adapter = as_detector(holder(forward)(torch.compile(tiny.Tiny())))
    for detector in adapter, Defended(adapter, nn.Identity()):
        results = mart.evaluate(detector, [tiny.picture(0)], class_names=tiny.CLASSES)
        assert results.metrics["test_metrics/map"] > 0


def test_a_surrogate_may_be_wrapped(model, dataset):
    chosen = {
        name: mart.attacks.transfer(surrogate=surrogate, eps=8, steps=1)
        for name, surrogate in (("bare", model), ("wrapped", nn.DataParallel(Holder(model))))
    }
    figures = mart.evaluate(model, [dataset[0]], chosen).metrics
    assert figures["test_metrics/wrapped/map"] == figures["test_metrics/bare/map"]


def build_tiler():
    return holder(only_large)(torch.compile(tiny.Tiny()))


@pytest.mark.parametrize("saved", [tiny.Tiny, build_tiler])
def test_a_wrapper_that_runs_as_it_is_takes_its_own_weights_or_its_model_s(saved, tmp_path):
    path = tmp_path / "weights.pt"
    torch.save({name: 2 * weight for name, weight in saved().state_dict().items()}, path)
    model = {"_target_": "mart.detectors.from_factory", "factory": f"{__name__}.build_tiler"}
    detector = with_weights(model, path, load_checkpoint(path), tiny.CLASSES, None)
    assert torch.equal(detector.network.model.weight, 2 * tiny.Tiny().weight)


def build():
    bare = mart.detectors.small_faster_rcnn(num_classes=3, min_size=96, max_size=128).model
    return nn.DataParallel(Lit(with_compiled_backbone(bare)))


@pytest.mark.slow
def test_the_command_loads_and_trains_a_wrapped_model(demo, trained, model, tmp_path):
    wrapper = build()
    as_detector(wrapper).network.load_state_dict(model.state_dict())  # and not into its teacher
    torch.save(wrapper.state_dict(), tmp_path / "wrapper.pt")
    torch.save(model.state_dict(), tmp_path / "bare.pt")
    command = [each for each in demo if not each.startswith("model.")]
    command += ["model=python", f"model.factory={__name__}.build"]
    expected = mart.Results.load(trained).metrics["test_metrics/map"]
    for name in ("wrapper", "bare"):
        results = run(tmp_path / name, *command, "fit=false", f"weights={tmp_path / name}.pt")
        assert results["metrics"]["test_metrics/map"] == pytest.approx(expected)
    run(tmp_path / "fit", *command, f"weights={tmp_path}/bare.pt", "trainer.max_steps=2")
    weights = checkpoint_of(tmp_path / "fit")["state_dict"]
    assert weights.keys() == model.state_dict().keys()
    assert not all(map(torch.equal, weights.values(), model.state_dict().values()))


def build_trainable():
    detector = mart.detectors.small_faster_rcnn(num_classes=3, min_size=96, max_size=128)
    with_compiled_backbone(detector.model)
    wrapper = Trainable(detector)
    wrapper.teacher = copy.deepcopy(detector)
    return wrapper


@pytest.mark.slow
def test_a_run_that_saved_the_wrapper_s_names_resumes(demo, tmp_path):
    command = [each for each in demo if not each.startswith("model.")]
    command += ["model=python", f"model.factory={__name__}.build_trainable"]
    run(tmp_path, *command, "trainer.max_steps=2", "+trainer.limit_test_batches=1")

    def renamed(values, part="model"):
        return {
            f"{part}.model.{name}".replace("backbone.", "backbone._orig_mod."): value
            for name, value in values.items()
        }

    stored = checkpoint_of(tmp_path)
    weights, state = stored["state_dict"], stored["training_state"]
    zeros = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    stored["state_dict"] = renamed(weights) | renamed(zeros, "teacher")
    moments = {name.removeprefix("model."): each for name, each in state["optimizer"].items()}
    state["optimizer"] = renamed(moments)
    torch.save(stored, tmp_path / "checkpoints" / "last.ckpt")

    loaded = mart.load_detector(tmp_path, trust_code=True).network.state_dict()
    torch.testing.assert_close(dict(loaded), dict(weights))
    run(tmp_path, f"resume={tmp_path}", "trust_code=true", "trainer.max_steps=3")
    moments = checkpoint_of(tmp_path)["training_state"]["optimizer"]
    assert {int(each["step"]) for each in moments.values()} == {3}
