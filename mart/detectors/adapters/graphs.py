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
    """Holds a graph that takes a list of images."""

    def __init__(self, graph: Any) -> None:
        if isinstance(graph, ExportedProgram):
            graph = graph.module()
        _require_list_input(graph)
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
            output = in_own_precision(self.graph, [image], self)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError, ValueError, torch.jit.Error) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise UserError(
                f"The detector's graph failed on a list of one image {tuple(image.shape)} "
                f"({cause}). Give the model before its export, or a function that prepares the "
                "images for the graph."
            ) from error
        if isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], Mapping):
            output = output[1]  # torchvision's scripts give their losses too
        if isinstance(output, list) and len(output) == 1:
            return output[0]
        return output  # a trace can give no list of dicts, but it can give one dict


def _require_list_input(graph: Any) -> None:
    """Of a single tensor, nothing says whether it is a batch, or how it must be prepared."""
    if isinstance(graph, GraphModule):
        inputs = next(iter(graph.graph.find_nodes(op="placeholder")), None)
        takes_list = inputs is not None and inputs.name.endswith("_0")  # the list's first item
    else:
        function = graph if isinstance(graph, ScriptFunction) else getattr(graph, "forward", None)
        arguments = getattr(getattr(function, "schema", None), "arguments", ())
        kinds = [str(each.type) for each in arguments if each.name != "self"]
        takes_list = kinds[:1] == ["List[Tensor]"]
    if not takes_list:
        raise UserError(
            "This graph doesn't take a list of images. Give a function that does, calls the graph, "
            "and gives a dict of boxes, scores and labels for each image."
        )
