"""Read a run's `results.json`, and lay out its figures."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mart.errors import UserError
from mart.files import require_known_format
from mart.types import CLEAN

RESULTS_FORMAT = 1
RESAMPLES_FILE = "resamples.json"
Results = dict[str, Any]


def read_results(run_folder: Path) -> Results:
    path = run_folder / "results.json"
    try:
        results = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} can't be read ({error}). Give a finished run's folder.") from error
    if not isinstance(results, dict) or "format" not in results:
        raise UserError(f"{path} is not a run's results: it has no format number.")
    require_known_format(path, results["format"], RESULTS_FORMAT)
    return results


def example_files(run_folder: Path, name: str) -> list[Path]:
    """Those of the attack's parts too, such as `corruptions/fog/3`."""
    return list((run_folder / "attacks" / name).glob("**/examples/*.json"))


def read_examples(run_folder: Path, name: str) -> list[dict[str, Any]]:
    """Give an attack's kept examples, the most harmed first."""
    examples = [json.loads(path.read_bytes()) for path in example_files(run_folder, name)]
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
        return self.results["attacks"].get(self.name, {})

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
    return [Row(results, name) for name in (CLEAN, *results["attacks"])]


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
