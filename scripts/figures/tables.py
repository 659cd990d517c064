"""The tables of the pages. Each shows the rows that are stored, and nothing for the others."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from scripts.figures.jobs import JOBS
from scripts.figures.rows import Row
from scripts.measures.output import Figures

Line = list[object]
Measured = dict[str, Figures]  # by what follows the table's prefix in the job's name


@dataclass
class Table:
    """Its lines come from the jobs whose names begin with `prefix`."""

    prefix: str
    headings: list[str]
    lines: Callable[[Measured], Iterator[Line]]

    def rows_among(self, rows: dict[str, Row]) -> dict[str, Row]:
        return {name: rows[name] for name in JOBS if name in rows and name.startswith(self.prefix)}

    def measured(self, rows: dict[str, Row]) -> Measured:
        own = self.rows_among(rows)
        return {name.removeprefix(self.prefix): row["figures"] for name, row in own.items()}

    def markdown(self, rows: dict[str, Row]) -> str:
        rows = self.rows_among(rows)
        if not rows:
            return "Nothing is measured yet."
        lines = [self.headings, ["---"] * len(self.headings), *self.lines(self.measured(rows))]
        table = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
        return f"{table}\n\n{origin(rows)}"


def origin(rows: dict[str, Row]) -> str:
    """Say what measured the rows. If they differ in that, each sentence names its jobs."""
    names_by_origin: dict[str, list[str]] = {}
    for name, row in rows.items():
        versions, machine = row["versions"], row["machine"]
        words = f"mart {versions['mart']}"
        if versions["standard"]:
            words += f", version {versions['standard']} of `standard`"
        threads = "one thread" if machine["threads"] == 1 else f"{machine['threads']} threads"
        words += f" and torch {machine['torch']}, on {threads} of the CPU {machine['cpu']}"
        names_by_origin.setdefault(words, []).append(f"`{name}`")
    if len(names_by_origin) == 1:
        return f"This was measured with {words}."
    return "\n".join(
        f"For {', '.join(names)}, this was measured with {words}."
        for words, names in names_by_origin.items()
    )


def with_interval(figure: Figures, form: str = ".3f") -> str:
    value, (low, high) = figure["value"], figure["interval"]
    if value is None:
        return "undefined"
    return f"{value:{form}}" if low is None else f"{value:{form}} [{low:{form}}, {high:{form}}]"


def doubt(figures: Figures, attack: str) -> str:
    is_doubted = any(each["attack"] in (attack, "clean") for each in figures["doubts"])
    return " (its own checks doubt this)" if is_doubted else ""


def seconds(value: float) -> str:
    return f"{value:.3g} s" if value < 100 else f"{value:,.0f} s"


def times(ratio: float) -> str:
    return f"{ratio:.1f}" if ratio < 100 else f"{ratio:.0f}"


def strength(measured: Measured) -> Iterator[Line]:
    last_detector = None
    for name, figures in measured.items():
        detector, eps = name.split("-eps")
        if detector != last_detector:
            clean, title = figures["clean"], f"`{detector}`, on {figures['pictures']} pictures"
            yield [title, "None", "", with_interval(clean["map"]), f"{clean['map_50']:.3f}"]
        last_detector = detector
        for attack in ("pgd", "standard"):
            left = figures[attack]
            title = f"`{attack}`, eps {eps}{doubt(figures, attack)}"
            gradients = f"{left['gradients']:.0f}"
            yield ["", title, gradients, with_interval(left["map"]), f"{left['map_50']:.3f}"]


def defenses(measured: Measured) -> Iterator[Line]:
    for name, figures in measured.items():
        written, standard = figures["written"], figures["standard"]
        maps = [f"{each:.3f}" for each in (standard["clean_map"], written["map"], standard["map"])]
        yield [f"`{name}`", *maps, f"{written['gradients']:.0f} and {standard['gradients']:.0f}"]


def stickers(measured: Measured) -> Iterator[Line]:
    for name, figures in measured.items():
        yield [
            f"`{name}`, at {figures['threshold']}{doubt(figures, 'standard_patch')}",
            f"{figures['found']:.0f} of {figures['vehicles']:.0f}",
            *(with_interval(figures[cover], ".0%") for cover in ("patch", "grey", "random")),
        ]


def race_ratio(figures: Figures, key: str) -> str:
    if not figures["reached"]:
        return "Not reached"
    return times(figures["art"][key] / figures["standard"][key])


def races(measured: Measured) -> Iterator[Line]:
    for name, figures in measured.items():
        art, standard = figures["art"], figures["standard"]
        yield [
            "`{}`, eps {}".format(*name.split("-eps")),
            " and ".join(f"{step:g}" for step in figures["art_steps"]),
            f"{art['map']:.3f}, {art['map_50']:.3f}",
            seconds(art["attack_seconds"]),
            f"{standard['map']:.3f}, {standard['map_50']:.3f}",
            standard["max_gradients"],
            seconds(standard["attack_seconds"]),
            race_ratio(figures, "attack_seconds"),
            race_ratio(figures, "whole_seconds"),
        ]


def speeds(measured: Measured) -> Iterator[Line]:
    titles = {"attack": "An attack step", "training": "A training step", "map": "mAP"}
    for work, figures in measured.items():
        sides, device = figures["sides"], figures["device"]
        title = titles[work] if device == "cpu" else f"{titles[work]} on {device}"
        ours = next(side for name, side in sides.items() if name.startswith("mart"))
        for name, side in sides.items():
            ratio = times(side["seconds"] / ours["seconds"])
            yield [title, name, seconds(side["seconds"]), ratio, f"{side['peak_mib']:,}"]
            title = ""


def large_data(measured: Measured) -> Iterator[Line]:
    if figures := measured.get("opening"):
        file = f"a COCO file of {figures['megabytes']:.0f} MB, with {figures['boxes']:,} boxes"
        for name, side in figures["sides"].items():
            yield [f"{name} opens {file}", seconds(side["seconds"]), *memory(side)]
    if figures := measured.get("memory"):
        yield [f"The metric scores {figures['pictures']:,} pictures", "", *memory(figures)]
    if figures := measured.get("intervals"):
        for classes, taken in figures["seconds_by_classes"].items():
            title = (
                f"The intervals of {figures['pictures']:,} pictures with {int(classes):,} classes"
            )
            yield [title, seconds(taken), "", ""]


def memory(figures: Figures) -> list[str]:
    return [f"{figures['peak_mib']:,.0f}", f"{figures['kept_mib']:,.0f}"]


def operators(measured: Measured) -> Iterator[Line]:
    for work, counts in measured[""].items():
        yield [work, f"{counts['operators']:,}", counts["syncs"]]


TABLES = {
    "strength": Table(
        "strength/", ["detector", "attack", "gradients a picture", "`map`", "`map_50`"], strength
    ),
    "defenses": Table(
        "defense/",
        ["defence", "clean", "written attack", "`standard`", "their gradients a picture"],
        defenses,
    ),
    "stickers": Table(
        "sticker/",
        ["detector and threshold", "vehicles found", "lost to the patch", "to grey", "to random"],
        stickers,
    ),
    "races": Table(
        "race/",
        [
            *("detector", "ART's step sizes", "ART leaves", "ART's time", "`standard` leaves"),
            *("`max_gradients`", "its time", "times sooner", "for the whole call"),
        ],
        races,
    ),
    "speeds": Table("speed/", ["work", "by", "time", "times mart's", "peak MiB"], speeds),
    "large data": Table("scale/", ["work", "time", "peak MiB", "kept MiB"], large_data),
    "operators": Table("operators", ["work", "operators", "syncs"], operators),
}
