"""A pass that has to be repeated gets the random draws that it had."""

import torch

from tests.test_batches import MIXED, Counting, noisy, outcomes
from tests.tiny import Tiny


def test_running_out_of_memory_changes_no_draw_of_a_random_defence(capsys):
    halved = outcomes(noisy(Counting(fits=1)), 2, {}, MIXED[:2])
    assert "don't fit the device" in capsys.readouterr().out
    torch.testing.assert_close(halved, outcomes(noisy(Tiny()), 1, {}, MIXED[:2]))
