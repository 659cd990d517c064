"""Find the model inside a wrapper that only passes calls on, such as `DataParallel`.

That model gives the wrapper's detections, and also has the training losses and the fast paths.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType

from torch import nn
from torch._dynamo import OptimizedModule
from torch.nn.parallel import DataParallel, DistributedDataParallel

from mart.detectors.adapters.alterations import has_hooks, runs_only_forward
from mart.detectors.adapters.any_module import InFront, Wrapped
from mart.detectors.adapters.pass_through import compiled_from, module_called_by
from mart.errors import UserError, first_few, warn

# What a module has in place of methods that its author didn't write.
_PLACEHOLDERS = (
    "_forward_unimplemented",
    "LightningModule.forward",
    "LightningModule.predict_step",
)


def model_inside(wrapper: object) -> object | None:
    """Give what `wrapper` passes its calls on to, or None if it may do more than that."""
    if isinstance(wrapper, partial):
        if not wrapper.args and all(value is None for value in wrapper.keywords.values()):
            return wrapper.func
    elif isinstance(wrapper, MethodType) and isinstance(wrapper.__self__, nn.Module):
        module = wrapper.__self__
        if wrapper == module.__call__ or (wrapper == module.forward and runs_only_forward(module)):
            return module
    if not callable(wrapper) or declares(wrapper, "candidates") or declares(wrapper, "gives"):
        return None
    if isinstance(wrapper, nn.Module):
        if has_hooks(wrapper):
            return None
        if _is_torch_wrapper(wrapper):
            return next(wrapper.children())
        if _is_placeholder(wrapper.forward) and runs_only_forward(wrapper):
            return _only_model_of(wrapper)
        if type(wrapper).train is not nn.Module.train:  # it may change its model with the mode
            return None
        if type(wrapper) is nn.Sequential and len(wrapper) == 1:
            return wrapper[0]
    return module_called_by(wrapper)


def declares(owner: object, name: str) -> bool:
    """Whether it has this attribute itself. A compiled module shows those of its model too."""
    return inspect.getattr_static(owner, name, None) is not None


def weights_prefix(wrapper: object, inner: object) -> str:
    """Give what stands before the keys of `inner` in the wrapper's state dict."""
    modules = wrapper.named_modules() if isinstance(wrapper, nn.Module) else ()
    return next((f"{path}." for path, module in modules if module is inner), "")


def with_plain_parts(model: nn.Module) -> nn.Module:
    """Give the model as it was before it, or any part of it, was compiled or made parallel.

    Only the modules on the way to such a part are copied, and all weights are shared.
    """
    # Hooks, and these adapters, would go on calling the original, whose mode we would not set.
    if has_hooks(model) or isinstance(model, Wrapped | InFront):
        return model
    if _is_torch_wrapper(model):
        return with_plain_parts(next(model.children()))
    parts = {name: part for name, part in model._modules.items() if part is not None}
    plain_parts = {name: with_plain_parts(part) for name, part in parts.items()}
    set_on_it = {name: value for name, value in vars(model).items() if inspect.isroutine(value)}
    compiled = [name for name, value in set_on_it.items() if _is_compiled(model, name, value)]
    if not compiled and plain_parts == parts:
        return model
    if any(hasattr(type(model), name) for name in set_on_it.keys() - compiled):
        return model  # a replaced method is bound to this very object
    plain = copy.copy(model)
    plain._modules = {**model._modules, **plain_parts}
    for name in compiled:
        vars(plain).pop(name, None)
    return plain


def _is_torch_wrapper(module: nn.Module) -> bool:
    """Whether it is one of those that change only how fast, and where, their model runs."""
    if isinstance(module, OptimizedModule):
        return compiled_from(module.forward) is not None
    if not isinstance(module, DataParallel | DistributedDataParallel):
        return False
    if "forward" in vars(module) or not runs_only_forward(module):
        return False
    return type(module).forward in (DataParallel.forward, DistributedDataParallel.forward)


def _is_compiled(module: nn.Module, name: str, value: Callable[..., object]) -> bool:
    """Whether `module.compile()` set this attribute, or it is the module's method, compiled."""
    if name == "_compiled_call_impl":
        return True
    method = getattr(type(module), name, None)
    return callable(method) and compiled_from(value) == MethodType(method, module)


def _is_placeholder(method: object) -> bool:
    return getattr(method, "__qualname__", "") in _PLACEHOLDERS


def _is_metric(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("torchmetrics.") for kind in type(module).__mro__)


def _only_model_of(holder: nn.Module) -> nn.Module:
    kind = type(holder).__name__
    # Any other part, such as a normalisation, may belong in front of the model.
    models = {name: part for name, part in holder.named_children() if not _is_metric(part)}
    methods = [getattr(holder, name, None) for name in ("predict", "predict_step")]
    predicts = any(each and not _is_placeholder(each) for each in methods)
    if len(models) != 1 or predicts:
        choice = f", or give the part that you mean: {first_few(models)}" if models else ""
        raise UserError(
            f"This {kind} has no forward. Write one that gives the detections of a list of "
            f"images{choice}."
        )
    ((name, model),) = models.items()
    warn(f"This {kind} has no forward, so its .{name} is taken, without any code around it.")
    return model
