"""Why mart doesn't take some of ultralytics' models, and what their users can do."""

from mart.errors import UserError

HEADS = ("Detect", "v10Detect", "Segment", "Segment26", "Pose", "Pose26", "RTDETRDecoder")

NO_BOXES = "It finds no boxes, and mart tests detectors."
ORIENTED = (
    "Its boxes are oriented, and mart scores upright ones. To test the upright boxes around them, "
    "give a function that runs its predictor, and returns each result's obb.xyxy as boxes, "
    "obb.conf as scores and obb.cls + 1 as labels. It takes the attacks that need no gradient."
)
_PROMPTED = (
    "Its classes come from prompts. Set them, and give a function that runs its predictor. It "
    "takes the attacks that need no gradient."
)
_FOREIGN = (
    "That is none of ultralytics' heads that mart knows. Give a function that runs the model, and "
    "returns a dict of boxes, scores and labels for each image."
)


def require_known_head(name: str) -> None:
    if name in HEADS:
        return
    if name.startswith("OBB"):
        cause = ORIENTED
    elif name.startswith(("World", "YOLOE")):
        cause = _PROMPTED
    elif name in ("Classify", "Depth", "SemanticSegment"):
        cause = NO_BOXES
    else:
        cause = _FOREIGN
    raise UserError(f"This ultralytics model ends in {name}. {cause}")
