"""Change a model for one pass, and put it back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


@contextmanager
def with_attributes(owner: object, **values: object) -> Iterator[None]:
    """Set these attributes inside the block, where `owner` has them."""
    with ExitStack() as undo:
        for name, value in values.items():
            if not hasattr(owner, name):
                continue
            before, was_own = getattr(owner, name), name in vars(owner)
            setattr(owner, name, value)
            if name in vars(owner) and not was_own:  # it was the class's
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, before)
        yield


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in model.modules():
            if module.training:
                undo.enter_context(with_attributes(module, training=False))
        yield


@contextmanager
def recorded_inputs(part: object) -> Iterator[list[list[Any]]]:
    """Collect the arguments of each call of `part` inside the block, if it is a module."""
    calls: list[list[Any]] = []

    def record(_part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append([*args, *kwargs.values()])

    with ExitStack() as undo:
        if isinstance(part, nn.Module):
            # Ahead of the user's hooks, which act again when we call the part ourselves.
            undo.enter_context(
                part.register_forward_pre_hook(record, with_kwargs=True, prepend=True)
            )
        yield calls
