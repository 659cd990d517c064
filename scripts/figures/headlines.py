"""The README's few figures, each as a sentence that links to its table."""

from collections.abc import Iterator

from scripts.figures.rows import Row
from scripts.figures.tables import TABLES, Measured, race_ratio, times

DETECTORS = {
    "ordinary": "a small Faster R-CNN",
    "hardened": "its hardened form",
    "resnet50": "Faster R-CNN ResNet-50",
}


def headlines(rows: dict[str, Row]) -> str:
    measured = {name: row["figures"] for name, row in rows.items()}
    sentences = [*race(rows), *steps(measured), *hardening(measured), *sticker(measured)]
    return "\n".join(f"- {sentence}" for sentence in sentences) or "Nothing is measured yet."


def race(rows: dict[str, Row]) -> Iterator[str]:
    """It names every race, so that it can't quote only the best."""
    outcomes = []
    for name, figures in TABLES["races"].measured(rows).items():
        detector, eps = name.split("-eps")
        sooner = f"{race_ratio(figures, 'attack_seconds')} times sooner"
        outcome = sooner if figures["reached"] else "not at all"
        outcomes.append(f"\n  - {outcome} on {DETECTORS[detector]} at eps {eps}")
    if outcomes:
        yield (
            "`standard` [reaches the figures](docs/performance.md#the-time-to-arts-figures) of the "
            f"Adversarial Robustness Toolbox's (ART's) 40-step PGD{','.join(outcomes)}."
        )


def steps(measured: Measured) -> Iterator[str]:
    for work, words, other in (
        ("attack", "An attack step", "ART's"),
        ("training", "A training step", "that of a plain torchvision loop"),
    ):
        if figures := measured.get(f"speed/{work}"):
            peer, ours, *_in_bf16 = figures["sides"].values()
            ratio = peer["seconds"] / ours["seconds"]
            yield (
                f"[{words}](docs/performance.md#against-the-peers) on Faster R-CNN ResNet-50 is "
                f"{times(ratio)} times as fast as {other}."
            )


def hardening(measured: Measured) -> Iterator[str]:
    before, after = (measured.get(f"strength/{name}-eps4") for name in ("ordinary", "hardened"))
    if before and after:
        was, has_become = (each["standard"]["map"]["value"] for each in (before, after))
        yield (
            "[Hardening](docs/results.md#attacks-and-hardening) takes a small Faster R-CNN's `map` "
            f"under `standard` at eps 4 from {was:.3f} to {has_become:.3f}."
        )


def sticker(measured: Measured) -> Iterator[str]:
    if figures := measured.get("sticker/ordinary"):
        yield (
            f"[A sticker](docs/results.md#stickers) hides {figures['patch']['value']:.0%} of the "
            f"vehicles that a small Faster R-CNN finds, and a grey square "
            f"{figures['grey']['value']:.0%}."
        )
