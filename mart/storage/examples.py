"""The format of the examples that a run keeps for its gallery, as typed values."""

from msgspec import Struct, field

from mart.storage.results import Number, Side


class ExampleBox(Struct, kw_only=True, omit_defaults=True):
    """A confident detection, or a missed object, which has no score."""

    verdict: str  # found, missed, mislabelled or invented
    box: tuple[Number, Number, Number, Number]  # xyxy, in pixels of the full image
    class_name: str = field(name="class")
    score: Number | None = None


class ExamplePanel(Struct, kw_only=True):
    jpeg: str  # in base64
    boxes: list[ExampleBox]


class Example(Struct, kw_only=True):
    """One of an attack's most damaged images, as `attacks/<name>/examples/` holds it.

    Attributes:
        size: The full image's width and height. The panels may be smaller.
        gain: The factor by which `difference` enlarges the change.
        harm: Orders the examples. It is higher where the attack did more.
        shown_from: The score from which the panels show detections. It is the run's threshold,
            unless the harm shows only at another score.
        key: The image's key in the journal.
        attack: The name of the attack, or of its part that harmed this image most.
    """

    size: tuple[Side, Side]
    gain: Number
    clean: ExamplePanel
    attacked: ExamplePanel
    difference: ExamplePanel
    file_name: str
    harm: Number
    key: str
    attack: str
    shown_from: Number = 0.5
