import itertools
from collections import Counter

import pytest
import torch
from pytorch_lightning.loggers import CSVLogger
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from mart.callbacks import DeviceStatsMonitor, SpeedMonitor, device_stats, get_device_stats, speed
from mart.callbacks.speed import peak_flops
from mart.datamodules import collate
from mart.errors import MartWarning
from mart.models import LitModular
from mart.models.flops import FlopCounts
from mart.report.checks import time_warnings
from tests.helpers import logged, run
from tests.test_attacks import Toy
from tests.test_lit_modular import plain_trainer

BOTH = "callbacks=[speed_monitor,device_stats]"


class Reads(TorchDispatchMode):
    """Counts the single values that are read back from tensors."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*arguments, **(options or {}))


@pytest.mark.slow
def test_monitors_log_and_change_no_result(demo, tmp_path):
    common = *demo, "trainer.max_steps=4", "trainer.log_every_n_steps=2", "attack=fgsm"
    watched = run(
        tmp_path / "on", *common, BOTH, "callbacks.speed_monitor.peak_flops_per_device=1e12"
    )
    plain = run(tmp_path / "off", *common)
    assert (watched["weights"], watched["metrics"]) == (plain["weights"], plain["metrics"])

    def at(step, key):
        return logged(tmp_path / "on", key)[step]

    assert at(2, "throughput/samples_per_sec") == pytest.approx(
        2 * at(2, "throughput/batches_per_sec")
    )
    assert at(4, "throughput/device/mfu") == pytest.approx(at(4, "throughput/flops_per_sec") / 1e12)
    assert at(2, "time/remaining_estimate") > at(4, "time/remaining_estimate") == 0
    assert at(4, "throughput/val/samples_per_sec") > 0
    assert at(7, "throughput/test/attack_steps_per_sec") == at(7, "throughput/test/samples_per_sec")
    assert watched["throughput"]["throughput/samples_per_sec"] == pytest.approx(
        at(4, "throughput/samples_per_sec")
    )
    of_the_test = watched["throughput"]["throughput/test/samples_per_sec"]
    assert f"<tr><th>test<td>{of_the_test:,.2f}<td>" in (tmp_path / "on/report.html").read_text()
    assert plain["throughput"] == {}
    assert all(
        watched["time_budget_seconds"][key] > 0 for key in ("data", "model", "attack", "saving")
    )


@pytest.mark.slow
def test_a_test_only_run_has_a_step_axis_and_no_guessed_mfu(evaluate, tmp_path):
    run(tmp_path, *evaluate, BOTH, "trainer.log_every_n_steps=1", "debug=profiler")
    assert list(logged(tmp_path, "device_stats/process_memory_mib")) == [151, 152, 153]
    assert list(logged(tmp_path, "throughput/test/flops_per_sec")) == [152, 153]
    assert not logged(tmp_path, "throughput/test/device/mfu")
    assert "test_step" in (tmp_path / "test-profile.txt").read_text()


@pytest.mark.parametrize(
    ("fast", "stats", "logs"), list(itertools.product([False, True], repeat=3))
)
def test_off_means_free(fast, stats, logs, dataset, tmp_path, monkeypatch):
    calls = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.update([name]) or original(*a, **k))

    count(speed, "gather_to_all")
    count(LitModular, "flops_per_batch")
    count(device_stats, "get_device_stats")

    def reads(callbacks):
        logger = CSVLogger(str(tmp_path)) if logs else False
        trainer = plain_trainer(
            max_epochs=1, callbacks=callbacks, logger=logger, log_every_n_steps=3
        )
        with Reads() as counted:
            trainer.fit(LitModular(Toy()), DataLoader([*dataset] * 2, collate_fn=collate))
        return counted.count

    assert reads([SpeedMonitor(enabled=fast), DeviceStatsMonitor(enabled=stats)]) == reads([])
    assert calls["flops_per_batch"] == 6 * (fast and logs)
    assert calls["gather_to_all"] == 2 * (fast and logs)  # the logging steps
    assert calls["get_device_stats"] == 3 * (stats and logs)  # and once at the start


def test_a_step_between_logging_steps_reads_nothing_from_the_device(dataset):
    # The meta device holds no values, so any read from it would raise.
    class OnMeta(LitModular):
        device = torch.device("meta")

    model = OnMeta(Toy().to("meta"))
    model.trainer = trainer = plain_trainer(max_steps=100, log_every_n_steps=20)
    trainer.strategy.optimizers = [model.configure_optimizers()]
    model.on_train_start()
    batch = model.transfer_batch_to_device(collate([dataset[0], dataset[1]]), model.device, 0)
    assert model.training_step(batch, 0).is_meta
    trainer.log_every_n_steps = 1
    with pytest.raises(RuntimeError, match="meta"):
        model.training_step(batch, 0)


def test_a_failing_monitor_ends_nothing(dataset, tmp_path):
    class Uncountable(LitModular):
        def flops_per_batch(self, batch):
            raise RuntimeError("no count")

    trainer = plain_trainer(
        max_steps=3, callbacks=[SpeedMonitor()], logger=CSVLogger(str(tmp_path), "csv")
    )
    with pytest.warns(MartWarning, match="no count"):
        trainer.fit(Uncountable(Toy()), DataLoader(dataset, collate_fn=collate))
    assert logged(tmp_path, "throughput/samples_per_sec")[3] > 0


def test_flops_are_those_of_the_convolution(dataset):
    counts, batch = FlopCounts(Toy()), collate([dataset[0]])
    forward = 2 * (4 * 94 * 126) * (3 * 3 * 3)
    assert counts.of("train", *batch) == counts.of("attack_step", *batch) == 2 * forward


@pytest.mark.parametrize(
    ("name", "precision", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", "bf16-mixed", 312e12),
        ("Tesla T4", "32", 8.1e12),
        ("Tesla T4", "bf16", None),
        ("NVIDIA RTX A1000", "16", None),
        ("NVIDIA T400", "16", None),
    ],
)
def test_peaks_are_looked_up_exactly(name, precision, peak):
    assert peak_flops(name, precision) == peak


def test_device_stats_name_their_units():
    stats = get_device_stats("cpu")
    assert stats["process_peak_memory_mib"] > 100
    assert all(key.endswith(("_percent", "_mib", "_count")) for key in stats)


def test_slow_loading_is_warned_of():
    (warning,) = time_warnings({"data": 20, "metrics": 5, "model": 75})
    assert warning.startswith("20% of the time went to data")
