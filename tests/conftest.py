import os
import tempfile

# Before torch loads: round as the command line does, and keep the tests off the network.
os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
os.environ["YOLO_CONFIG_DIR"] = (_yolo_settings := tempfile.TemporaryDirectory()).name
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings

from mart.data import CocoDetection, synthesize
from mart.detectors import small_faster_rcnn
from tests.helpers import QUICK, checkpoint_of, first_images, run

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield
    # A checkpoint of a ResNet-50 takes 300 MB, and pytest keeps its last three folders.
    for path in tmp_path.rglob("*.ckpt"):
        path.unlink()


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder and its lock, the same for all workers."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    base = Path(os.environ.get("MART_TEST_FIXTURES", base))  # keeps them for the next run
    return base, FileLock(base / "lock")


@pytest.fixture(scope="session")
def scenes(shared):
    """A `paths.data_dir` of synthetic scenes, with 3 in its test split."""
    base, lock = shared
    with lock:
        if not (base / "scenes").exists():
            synthesize(
                base / "scenes", width=128, height=96, images=60, val_images=21, dev_images=3
            )
    return base / "scenes"


@pytest.fixture(scope="session")
def dev(scenes):
    return scenes / "carla_over_obj_det" / "dev"


@pytest.fixture(scope="session")
def demo(scenes):
    """The overrides of a demo with no attack, sized for these scenes."""
    small = "model.min_size=96", "model.max_size=128", "+trainer.limit_val_batches=2"
    return ("experiment=demo", f"paths.data_dir={scenes}", *small, *QUICK, "attack=[]")


@pytest.fixture(scope="session")
def trained(shared, demo):
    """A finished run whose detector really finds things."""
    base, lock = shared
    with lock:
        if not (base / "trained" / "report.html").exists():
            run(base / "trained", *demo, "trainer.max_steps=150", "model.training_metrics=false")
    return base / "trained"


@pytest.fixture(scope="session")
def evaluate(trained):
    """The overrides that test the trained detector again."""
    return f"resume={trained}", "fit=false"


@pytest.fixture
def on_val_images(scenes, tmp_path):
    """Give the overrides that test on the first `count` of 21 other images."""
    val = scenes / "carla_over_obj_det" / "val"

    def overrides(count):
        path = first_images(val / "kwcoco_annotations.json", count, tmp_path / f"{count}.json")
        return f"datamodule.test_dataset.root={val}", f"datamodule.test_dataset.annFile={path}"

    return overrides


@pytest.fixture
def detector(trained):
    built = small_faster_rcnn(num_classes=3, min_size=96, max_size=128, trainable_backbone_layers=5)
    built.model.load_state_dict(checkpoint_of(trained)["state_dict"])
    return built


@pytest.fixture
def dataset(dev):
    return CocoDetection(dev, dev / "kwcoco_annotations.json", modalities=["rgb"])


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("MART_REAL_DATA"):
        pytest.skip("MART_REAL_DATA is not set")
    return Path(os.environ["MART_REAL_DATA"]).absolute()
