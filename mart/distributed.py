"""Collectives that also work when there is only one process."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def global_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def gather_states(
    states: Any, rank: int | None = None, group: "dist.ProcessGroup | None" = None
) -> list[Any] | None:
    """Collect every rank's states, unreduced, in two collectives whatever their size.

    Args:
        states: Nested dicts, lists and tuples of tensors, ints, floats, bools, strings and None.
            Shapes, lengths and keys may differ between ranks.
        rank: The global rank that receives them, as in `torch.distributed`; None for all.
        group: The ranks that take part. A process outside it gets None.

    Returns:
        The states in the group's rank order, with tensors copied to the CPU; None on a rank that
        does not receive.

    Raises:
        TypeError: On every rank, if any rank holds an unsupported type.
    """
    if is_distributed() and dist.get_rank(group) < 0:
        return None
    members = dist.get_process_group_ranks(group or dist.group.WORLD) if is_distributed() else [0]
    if rank is not None and rank not in members:
        raise ValueError(f"rank={rank} is not one of the group's ranks, {members}.")
    if len(members) == 1:
        return [_plain_copy(states)]

    try:
        own = _plain_copy(states)
    except TypeError as error:
        # The others are about to wait for this rank, so the error travels instead of the states.
        own = TypeError(f"On rank {global_rank()}: {error}")
    gathered: list[Any] = [None] * len(members)
    dist.all_gather_object(gathered, own, group=group)
    for each in gathered:
        if isinstance(each, TypeError):
            raise each
    return gathered if rank in (None, global_rank()) else None


def gather_to_all(states: Any) -> list[Any]:
    """Give every rank the list of all ranks' states, as `gather_states` takes them."""
    gathered = gather_states(states)
    assert gathered is not None
    return gathered


def from_rank_zero(value: Any) -> Any:
    """Give every rank the value of rank 0. No rank returns before all have called."""
    return gather_to_all(value if global_rank() == 0 else None)[0]


def largest_across_ranks(values: list[int]) -> list[int]:
    """Give the element-wise maximum over the ranks, in one small collective."""
    if world_size() == 1:
        return values
    tensor = torch.tensor(values, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(tensor, op=dist.ReduceOp.MAX)
    return tensor.tolist()


def _plain_copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        # A copy, because saving a view would send all of its storage.
        return value.detach().as_subclass(Tensor).to("cpu", copy=True)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, float):  # NumPy's float64 is one
        return float(value)
    if isinstance(value, dict):
        return {_plain_copy(key): _plain_copy(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain_copy(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_plain_copy(item) for item in value)
    raise TypeError(
        f"gather_states can't send a {type(value).__name__}; use tensors, numbers, lists and dicts."
    )
