"""A torchvision detector after `torch.jit.script`, with the labels that its eager form gets."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.jit import ScriptModule

from mart.detectors.adapter import Settings
from mart.detectors.adapters.graphs import GraphDetector
from mart.detectors.adapters.torchvision.base import count_outputs
from mart.types import Detections, Target

_LOSSES_AND_DETECTIONS = "Tuple[Dict[str, Tensor], List[Dict[str, Tensor]]]"
_ONE_STAGE_HEADS = ("RetinaNetHead", "FCOSHead")


def is_scripted_detector(model: object) -> bool:
    if not isinstance(model, ScriptModule) or not hasattr(model, "forward"):
        return False
    forward: Any = model.forward
    return str(forward.schema.returns[0].type) == _LOSSES_AND_DETECTIONS


class ScriptedDetector(GraphDetector):
    """Label 0 is no class, unless a RetinaNet or an FCOS is given a name for every output."""

    _shift = 0  # added to the script's labels

    def __init__(self, script: ScriptModule) -> None:
        super().__init__(script)
        kinds = [getattr(part, "original_name", None) for part in script.modules()]
        self.may_lack_background = any(kind in _ONE_STAGE_HEADS for kind in kinds)

    @property
    def class_count(self) -> int | None:
        outputs = count_outputs(self.network.state_dict())
        return None if outputs is None else outputs - 1 + self._shift

    @property
    def detection_limit(self) -> int | None:
        limits = (getattr(part, "detections_per_img", None) for part in self.network.modules())
        return next(filter(None, limits), None)

    @property
    def label_shift(self) -> int:
        return self._shift

    def settings(self) -> Settings:
        return {**super().settings(), "shift": self._shift}

    def name_classes(self, names: Sequence[str | None]) -> None:
        names_every_output = len(names) == count_outputs(self.network.state_dict())
        self._shift = int(self.may_lack_background and names_every_output)
        super().name_classes(names)

    def returned_for(
        self, images: Sequence[Tensor], targets: Sequence[Target] | None, *, detect: bool
    ) -> list[Detections]:
        outputs: Any = super().returned_for(images, targets, detect=detect)
        found = []
        for output in outputs:
            labels = output["labels"] + self._shift
            own = {"boxes": output["boxes"], "scores": output["scores"], "labels": labels}
            found.append({key: values[labels > 0] for key, values in own.items()})
        return found
