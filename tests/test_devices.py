"""A GPU that is found and doesn't work gives one message, with the cause and the fix."""

import pytest
import torch

import mart
from mart.errors import UserError
from tests.helpers import refusal
from tests.tiny import Tiny, picture

OLD_DRIVER = RuntimeError(
    "The NVIDIA driver on your system is too old (found version 11040). Please update it."
)
OTHER_CARD = torch.AcceleratorError(
    "CUDA error: no kernel image is available for execution on the device\nFor debugging, ..."
)
FAILED_START = torch.cuda.DeferredCudaCallError("CUDA call failed lazily at initialization")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OLD_DRIVER, "is too old (found version 11040))"),
        (OTHER_CARD, "for execution on the device)"),
        (FAILED_START, "at initialization)"),
    ],
)
def test_an_unusable_gpu(error, cause, demo, tmp_path, capsys, monkeypatch):
    def start():
        raise error

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start)
    with pytest.raises(UserError, match='or use device="cpu"') as in_python:
        mart.evaluate(Tiny(), [picture(0)], device="cuda")
    for message in str(in_python.value), refusal(capsys, tmp_path, *demo, "trainer=gpu").strip():
        assert f"{cause}. Install a build of torch" in message
        assert "\n" not in message


def test_too_few_gpus(demo, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    message = refusal(capsys, tmp_path, *demo, "trainer=gpu", "trainer.devices=[1]")
    assert message == "trainer=gpu needs 2 CUDA devices and finds 1. Lower trainer.devices.\n"
