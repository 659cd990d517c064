"""A detector as TorchScript or from `torch.export`, which is attacked through its detections."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.jit import ScriptFunction, ScriptModule

from mart.detectors.adapter import Settings
from mart.detectors.adapters.any_module import Wrapped
from mart.detectors.adapters.float32 import in_own_precision
from mart.detectors.adapters.temporary import in_eval_mode
from mart.errors import UserError
from mart.storage.checkpoints import tensors_sha256
from mart.storage.fingerprints import script_hash, short_hash


def is_graph(model: object) -> bool:
    is_exported = isinstance(model, GraphModule) and hasattr(model, "range_constraints")
    return is_exported or isinstance(model, ScriptModule | ScriptFunction | ExportedProgram)


class GraphDetector(Wrapped):
    """Holds a graph that takes a list of images, or a batch of them."""

    def __init__(self, graph: Any) -> None:
        if isinstance(graph, ExportedProgram):
            graph = graph.module()
        super().__init__(_Caller(graph))
        self.class_names = getattr(graph, "class_names", None)

    @property
    def network(self) -> nn.Module:
        return next(super().network.children(), nn.Module())

    def settings(self) -> Settings:
        graph = super().network.graph
        if not isinstance(graph, GraphModule):
            return {"script": script_hash(graph)}
        parts = [part for part in graph.modules() if isinstance(part, GraphModule)]
        constants = {
            f"{path}.{name}": value
            for path, part in graph.named_modules()
            for name, value in vars(part).items()
            if isinstance(value, Tensor)
        }
        return {"exported": short_hash([[part.code for part in parts], tensors_sha256(constants)])}


class _Caller(nn.Module):
    """Calls a graph as a module in Python would be called."""

    graph: Any

    def __init__(self, graph: Any) -> None:
        super().__init__()
        self._takes_a_list = _takes_a_list(graph)
        if hasattr(graph, "training"):
            self.graph, self.training = graph, graph.training
        else:  # a function, or a frozen script: it has no mode and no weights, so it is no part
            vars(self)["graph"] = graph

    def forward(self, images: Sequence[Tensor]) -> list[object]:
        # One at a time, because tracing and exporting fix the length of the list.
        with (
            in_eval_mode(self),
            torch.jit.optimized_execution(False),  # it rounds differently after a few passes
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", ".* always returns a .* tuple in scripting")
            return [self._detect(image) for image in images]

    def _detect(self, image: Tensor) -> object:
        try:
            output = in_own_precision(self._run, [image], self)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError, ValueError, torch.jit.Error) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise UserError(
                f"The detector's graph failed on an image {tuple(image.shape)} "
                f"({cause}). Give the model before its export, or a function that prepares the "
                "images for the graph."
            ) from error
        if isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], Mapping):
            output = output[1]  # torchvision's scripts give their losses too
        if isinstance(output, list) and len(output) == 1:
            return output[0]
        if self._takes_a_list:
            return output  # a trace can give no list of dicts, but it can give one dict
        raise UserError(
            f"For a batch of one image, the detector's graph gave a {type(output).__name__} and no "
            "list of one result. Give a function that takes a list of images, calls the graph, "
            "and gives a dict of boxes, scores and labels for each."
        )

    def _run(self, images: Sequence[Tensor]) -> object:
        return self.graph(list(images) if self._takes_a_list else torch.stack(list(images)))


def _takes_a_list(graph: Any) -> bool:
    if isinstance(graph, GraphModule):
        inputs = graph.graph.find_nodes(op="placeholder")
        return any(each.name.endswith("_0") for each in inputs)  # so it names a list's first item
    function: Any = graph if isinstance(graph, ScriptFunction) else getattr(graph, "forward", None)
    if function is None:
        raise UserError("This TorchScript has no forward. Give a function that calls it.")
    kinds = [str(each.type) for each in function.schema.arguments if each.name != "self"]
    return kinds[:1] == ["List[Tensor]"]
