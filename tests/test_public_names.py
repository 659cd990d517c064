"""The names that users' programs and stored configs hold. Everything else may move."""

import re
from pkgutil import resolve_name

import pytest

from tests.helpers import CHECKOUT

# What configs have written into run folders as a `_target_`.
STORED_TARGETS = {
    "mart.attacks": "corruptions mask noise patch pgd random_patch square standard transfer "
    "standard_patch stickers universal_patch universal_perturbation",
    "mart.callbacks": "DeviceStatsMonitor SpeedMonitor",
    "mart.datamodules": "DetectionDataModule",
    "mart.detectors": "BitDepth Blur Jpeg Median Noise RandomResize faster_rcnn fcos from_factory "
    "hugging_face onnx_model retinanet small_faster_rcnn torchvision_model transformers_model yolo "
    "LocalGradientSmoothing",
    "mart.metrics": "MeanAveragePrecision TorchmetricsMAP",
    "mart.models": "Optimization",
}
# What the hand-written docs show besides.
DOCUMENTED = {
    "mart": "Results Results.load Results.show as_detector evaluate load_detector save_detector",
    "mart.attacks": "Cascade GradientAttack Mislabel SharedObjective Stepper ThreatModel "
    "UniversalAttack.fit apgd armory_patch fgsm pgd_l2",
    "mart.callbacks": "get_device_stats",
    "mart.data": "CocoDetection",
    "mart.detectors": "ClassMap Moved",
    "mart.distributed": "gather_states",
    "mart.errors": "UserError",
    "mart.metrics": "bootstrap_intervals flatten_metrics",
    "mart.models": "LitModular",
    "mart.types": "Candidates DetectorOutput",
}


def dotted(table):
    return [f"{package}.{name}" for package, names in table.items() for name in names.split()]


@pytest.mark.parametrize("name", [*dotted(STORED_TARGETS), *dotted(DOCUMENTED)])
def test_a_public_name_is_where_users_know_it(name):
    # A module of the same name would resolve too, but could not be called.
    assert callable(resolve_name(name))


def test_every_target_of_the_configs_is_listed():
    from_configs = {
        target
        for path in CHECKOUT.glob("configs/**/*.yaml")
        for target in re.findall(r"_target_: (mart\.[\w.]+)", path.read_text())
    }
    assert from_configs <= set(dotted(STORED_TARGETS))
