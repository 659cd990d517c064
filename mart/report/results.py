"""Read a run's `results.json`, and lay out its figures."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mart.errors import UserError
from mart.report.shapes import Example, check_figures, check_record, read_json
from mart.storage.files import require_known_format
from mart.storage.privacy import private
from mart.types import CLEAN

RESULTS_FORMAT = 1
RESAMPLES_FILE = "resamples.json"
MARGINS_SUFFIX = "_margins"  # of a key in that file: the figure, and its margins below and above
Results = dict[str, Any]

_REBUILD = "Testing again with resume=RUN fit=false makes a run's results anew, from its journal."


def read_results(run_folder: Path, *, figures_only: bool = False) -> Results:
    """With `figures_only`, the file need hold no more than the gate reads."""
    path = run_folder / "results.json"
    try:
        results: Results = read_json(path, dict[str, Any])
    except UserError as error:
        raise UserError(f"{error} {_REBUILD}") from error
    if "format" not in results:
        raise UserError(f"{path} is not a run's results: it has no format number.")
    require_known_format(path, results["format"], RESULTS_FORMAT)
    try:
        check_figures(results)
        if not figures_only:
            check_record(results)
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). {_REBUILD}") from error
    return results


def read_to_publish(run_folder: Path) -> Results:
    """The results for a page or a table. Earlier releases stored the home folder's name."""
    try:
        results: Results = private(read_results(run_folder), {})
    except RecursionError as error:
        raise UserError(f"{run_folder / 'results.json'} is nested too deeply.") from error
    return results


def example_files(run_folder: Path, name: str) -> list[Path]:
    """Those of the attack's parts too, such as `corruptions/fog/3`.

    Neither a stored name nor a link leads out of the run's folder.
    """
    folder = run_folder / "attacks" / name
    if not _is_inside(folder, run_folder):
        return []
    found = folder.glob(f"**/examples/{'[0-9]' * 8}.json")
    return sorted(path for path in found if _is_inside(path, run_folder))


def _is_inside(path: Path, folder: Path) -> bool:
    try:
        return path.resolve(strict=True).is_relative_to(folder.resolve())
    except (OSError, ValueError, RuntimeError):  # no such path, no possible one, a loop of links
        return False


def whole_examples(run_folder: Path, name: str) -> dict[Path, dict[str, Any]]:
    """Give an attack's examples by their files, without those that are damaged."""
    examples = {}
    for path in example_files(run_folder, name):
        with suppress(UserError):
            examples[path] = read_json(path, Example)
    return examples


def read_examples(run_folder: Path, name: str) -> list[dict[str, Any]]:
    """Give an attack's whole examples, the most harmed first."""
    examples = whole_examples(run_folder, name).values()
    return sorted(examples, key=lambda each: (-each["harm"], each["file_name"]))


def prefix_of(name: str) -> str:
    """What the test keys of the clean images, or of an attack, begin with."""
    return "test_metrics/" if name == CLEAN else f"test_metrics/{name}/"


@dataclass
class Row:
    """The test figures of the clean images, or of one attack."""

    results: Results
    name: str

    @property
    def attack(self) -> dict[str, Any]:
        return self.results.get("attacks", {}).get(self.name, {})

    @property
    def settings(self) -> dict[str, Any]:
        return self.attack.get("settings", {})

    @property
    def prefix(self) -> str:
        return prefix_of(self.name)

    def figure(self, key: str) -> float | None:
        return self.results["metrics"].get(self.prefix + key)

    def bounds(self, key: str) -> tuple[float | None, float | None]:
        low, high = self.results["intervals"].get(self.prefix + key, (None, None))
        return low, high

    def interval(self, key: str) -> str:
        low, high = self.bounds(key)
        return "" if low is None else f"{low:.3f} to {high:.3f}"

    def drop(self, key: str) -> float | None:
        clean, own = Row(self.results, CLEAN).figure(key), self.figure(key)
        return None if self.name == CLEAN or clean is None or own is None else clean - own

    @property
    def _described(self) -> dict[str, Any]:
        described: dict[str, Any] = self.attack.get("threat") or _first_threat(self.settings)
        return described

    @property
    def threat(self) -> str:
        """The threat model without its `eps`. Figures compare only under the same one."""
        return str(self._described["kind"])

    @property
    def eps(self) -> float | None:
        eps: float | None = self._described["eps"]
        return eps

    @property
    def version(self) -> int | None:
        """That of `standard`, if this is it."""
        if "threat" in self.attack:
            version: int | None = self.attack["threat"].get("version")
            return version
        is_standard = self.settings.get("_target_") == "mart.attacks.standard"
        return self.settings.get("version", 2) if is_standard else None

    @property
    def full_version(self) -> str:
        """Such as `3`, or `3.1` for a revision of it. Empty if this is not `standard`."""
        if not self.version:
            return ""
        revision = self._described.get("revision")
        return f"{self.version}.{revision}" if revision else str(self.version)

    @property
    def recalled(self) -> int:
        """The images whose outcome came from the journal: of an attack in parts, the most."""
        counts = self.results.get("recalled", {})
        return max((n for name, n in counts.items() if name.split("/")[0] == self.name), default=0)

    @property
    def corruptions(self) -> tuple[list[str], list[int]]:
        """The kinds and the severities, if this is `corruptions`."""
        return self._described.get("kinds", []), self._described.get("severities", [])

    @property
    def is_control(self) -> bool:
        return bool(self._described["control"])

    @property
    def budget(self) -> str:
        return self.threat if self.eps is None else f"{self.threat} eps {self.eps:g}"


def _first_threat(settings: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 stored an attack's config, and not its own description."""
    if "eps" in settings:
        kind = "L2" if settings.get("norm") == "l2" else "L-inf"
        kind += " in the mask" if settings.get("masked") else ""
    elif "placement" in settings:
        size = "" if settings["placement"] == "corners" else f" {settings.get('size', 0.25):g}"
        kind = f"patch {settings['placement']}{size}"
    else:
        kind = "the mask" if settings.get("_target_") == "mart.attacks.mask" else ""
    metres = settings.get("depth_eps_m")
    return {
        "kind": kind + (f", depth {metres:g} m" if metres else ""),
        "eps": settings.get("eps"),
        "control": settings.get("_target_") == "mart.attacks.noise" or settings.get("steps") == 0,
    }


def rows_of(results: Results) -> list[Row]:
    if "test_metrics/map" not in results["metrics"]:
        return []
    attacks = [name for name in results.get("attacks", {}) if name != CLEAN]
    return [Row(results, name) for name in (CLEAN, *attacks)]


def is_synthetic(results: Results) -> bool:
    return any(split["synthetic"] for split in results["data"].values())


def tested_images(results: Results) -> str:
    """Say what the figures are of, such as `20 of 500 test images`."""
    test = results["data"]["test"]
    count, whole = test["scored_images"], test.get("images_before_limit", 0)
    sample = f"a sample of {count} of {whole}" if whole > test["images"] else str(count)
    kind = "synthetic test" if is_synthetic(results) else "test"
    noun = "image" if sample == "1" else "images"
    against = " without labels, against the clean detections" if test.get("unlabelled") else ""
    return f"{sample} {kind} {noun}{against}"


def training_stages(results: Results, *, with_data: bool = True) -> list[str]:
    """Say how the weights were trained, the oldest stage first. Empty where that is not known."""
    lines = []
    for stage in results["weights"].get("recipe", []):
        settings, words = stage["settings"], [f"{stage['last_step'] - stage['first_step']} steps"]
        for group, name in (key.split(".")[:2] for key in settings if key.endswith("._target_")):
            if group == "train_attack":
                eps = settings.get(f"{group}.{name}.eps")
                words.append(f"against {name}" + ("" if eps is None else f" eps {eps}"))
            elif group == "defense":
                words.append(f"behind {name}")
        if with_data:
            words.append(f"on {settings.get('datamodule.train_dataset.annFile')}")
            if stage["weights"] and not stage["first_step"]:
                words.append(f"from {stage['weights']}")
        lines.append(" ".join(dict.fromkeys(words)))
    return lines


def shown(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.3f}"
