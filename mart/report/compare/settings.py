"""A run's settings, under the keys of the command line, and those that tell runs apart.

They come from what the run recorded, and not only from its command. So a run that was tested again,
whose command names only its folder, still has its seed and its training.
"""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mart.report.rows import attack_rows
from mart.storage.keys import is_under
from mart.storage.results import RunResults, TrainingStage

Settings = dict[str, str]
UNSET = "unset"  # the value of a key that a run doesn't have

# These say where things lie or what a run is called. The weights and data are recorded otherwise.
_NO_SETTINGS = (
    *("seed", "resume", "fit", "weights", "recall", "trust_code", "task_name", "tags", "logger"),
    *("hydra", "paths", "datamodule.test_dataset.root", "datamodule.test_dataset.annFile"),
)
# A test may have other values of these than the training had.
_ALSO_OF_THE_TEST = ("defense", "trainer.precision", "model.min_size", "model.max_size")
_HASH_DIGITS = 12


def training_seeds(results: RunResults) -> list[object]:
    """One for each stage of the training, the oldest first."""
    return [stage.settings.get("seed") for stage in results.weights.recipe]


def seed_of(results: RunResults) -> str:
    """The seed with which the weights were last trained, or else the test's."""
    known = [seed for seed in training_seeds(results) if seed is not None]
    return str(known[-1] if known else results.seed)


def settings_of(results: RunResults) -> Settings:
    """All that is known to shape a run's figures, apart from its seeds."""
    return typed_settings(results) | recorded_settings(results)


def recorded_settings(results: RunResults) -> Settings:
    """Those that are known whatever the command named."""
    return training_settings(results) | _test_settings(results)


def typed_settings(results: RunResults) -> Settings:
    typed = _overrides(results)
    return {key: value for key, value in typed.items() if not is_under(key, *_NO_SETTINGS)}


def is_resumed(results: RunResults) -> bool:
    """Whether it took its settings from another run, so that its command names only changes."""
    return _overrides(results).get("resume", "null") not in ("null", "auto")


def _overrides(results: RunResults) -> Settings:
    overrides = [word.partition("=") for word in shlex.split(results.command) if "=" in word]
    return {key.lstrip("+~"): value for key, _, value in overrides if not key.startswith("-")}


def training_settings(results: RunResults) -> Settings:
    """The last stage has the plain keys, and those before it begin with `stage1.` and so on."""
    if not results.weights.recipe:
        return {}
    *earlier, last = results.weights.recipe
    settings = _stage_settings(last)
    for number, stage in enumerate(earlier, start=1):
        settings |= {f"stage{number}.{key}": text for key, text in _stage_settings(stage).items()}
    return settings


def _stage_settings(stage: TrainingStage) -> Settings:
    settings = {group: _members(group, stage.settings) for group in ("train_attack", "val_attack")}
    settings["trainer.max_steps"] = str(stage.max_steps)
    for key, value in stage.settings.items():
        if is_under(key, *_ALSO_OF_THE_TEST):
            settings[f"training.{key}"] = _spelled(value)
        elif key != "seed":
            settings[key] = _spelled(value)
    return settings


def _test_settings(results: RunResults) -> Settings:
    weights, test = results.weights, results.data.get("test")
    defenses = {name: own for name, own in results.defense.items() if own is not None}
    found: dict[str, Any] = {
        "model": results.model["name"],
        "defense": _one_or_a_list(list(defenses)),
        "weights": weights.recipe[0].weights if weights.recipe else weights.started_from,
        "threshold": results.threshold,
        "metric": results.metric,
        "trainer.precision": results.precision,
        "model.class_names": results.class_names,
        **_dotted("model", results.model),
        **_dotted("defense", defenses),
    }
    del found["model.name"]
    if not weights.recipe or (test is not None and test.unlabelled):
        found["weights.sha256"] = weights.sha256[:_HASH_DIGITS]
    if _is_cut_short(results):
        found["steps_trained"] = weights.recipe[-1].last_step
    if weights.backbone is not None:
        found["model.backbone_weights"] = weights.backbone.name
        found["model.backbone_weights.sha256"] = weights.backbone.sha256[:_HASH_DIGITS]
    if test is not None:
        found["test.annotations"] = test.annotations_sha256[:_HASH_DIGITS]
        found["test.pixels"] = (test.pixels_sha256 or "")[:_HASH_DIGITS]
    for part, code in results.own_code.items():
        found[f"{part.replace('/', '.')}.code"] = code.sha256[:_HASH_DIGITS]
    return {key: _spelled(value) for key, value in found.items()} | _attack_settings(results)


def _dotted(key: str, value: object) -> dict[str, object]:
    if not isinstance(value, dict):
        return {key: value}
    inner = [_dotted(f"{key}.{name}", each) for name, each in value.items()]
    return {name: each for settings in inner for name, each in settings.items()}


def _is_cut_short(results: RunResults) -> bool:
    """Whether it tested an unfinished training. Choosing the best step is part of a recipe."""
    weights = results.weights
    if not weights.recipe or _overrides(results).get("fit", "").lower() != "false":
        return False
    is_best = (weights.started_from or "").endswith("best.ckpt")
    return weights.recipe[-1].last_step < weights.recipe[-1].max_steps and not is_best


def _attack_settings(results: RunResults) -> Settings:
    """The values of an attack that ran with a list of budgets or efforts are a list again."""
    rows = [row for row in attack_rows(results) if not row.is_patch_control]
    values: dict[str, list[str]] = {"attack": [row.attack.family for row in rows]}
    for row in rows:
        own = row.attack.settings | {"version": row.version or row.revision}
        own |= {"budget": f"{row.budget} {row.aim}".strip(), "name": row.name}
        for key, value in own.items():
            values.setdefault(f"attack.{row.attack.family}.{key}", []).append(_spelled(value))
    return {key: _one_or_a_list(texts) for key, texts in values.items()}


def _members(group: str, keys: Iterable[str]) -> str:
    """Such as `fgsm`, from the key `train_attack.fgsm.eps`."""
    return _one_or_a_list([key.split(".")[1] for key in keys if key.startswith(f"{group}.")])


def _one_or_a_list(texts: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(texts))
    if len(distinct) > 1:
        return _spelled(distinct)
    return distinct[0] if distinct else "null"


def _spelled(value: object) -> str:
    """As an override has it, and alike for equal numbers."""
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def varied_keys(runs: Sequence[Settings]) -> list[str]:
    """Give the keys in which the runs differ, with a group before its members' keys."""
    keys = dict.fromkeys(key for run in runs for key in run)
    varied = [key for key in keys if any(_varies(key, run, runs) for run in runs)]
    return sorted(varied, key=lambda key: key.count("."))


def _varies(key: str, own: Settings, runs: Sequence[Settings]) -> bool:
    """Only runs of one choice count: `defense=null` says already that it has no `quality`."""
    parts = key.split(".")
    parents = [".".join(parts[:count]) for count in range(1, len(parts))]
    alike = [run for run in runs if all(run.get(each) == own.get(each) for each in parents)]
    return any(run.get(key) != own.get(key) for run in alike)


def telling_settings(runs: Sequence[Settings], typed: Iterable[str]) -> list[Settings]:
    """Give each run the few settings that tell it from the others.

    They are the varied ones among the `typed` keys, and as many others as it then takes. One word
    of a command, such as `experiment=harden`, may change dozens.
    """
    varied, typed = varied_keys(runs), set(typed)
    telling = [key for key in varied if key in typed]
    for key in varied:
        if _kinds(runs, [*telling, key]) > _kinds(runs, telling):
            telling.append(key)
    return [
        {key: run[key] for key in telling if key in run and _varies(key, run, runs)} for run in runs
    ]


def _kinds(runs: Sequence[Settings], keys: Sequence[str]) -> int:
    return len({tuple(map(run.get, keys)) for run in runs})


def as_overrides(settings: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def own_overrides(runs: Sequence[RunResults]) -> list[str]:
    """Give each run the words of its command that not all have, then its seed and training.

    What the table's columns and notes show is left out.
    """
    left_out = ["hydra.", "fit=", "attack="]
    for split in ("train", "val", "test"):
        used = [run.data[split] for run in runs if split in run.data]
        if len({(data.root, data.annotations_sha256) for data in used}) == 1:
            left_out += [f"datamodule.{split}_dataset.{key}=" for key in ("root", "annFile")]
    commands = [shlex.split(run.command) for run in runs]
    common = set.intersection(*map(set, commands))
    trainings = [{"seed": seed_of(run)} | training_settings(run) for run in runs]
    typed = ["seed", *(key for run in runs for key in typed_settings(run))]

    texts = []
    for words, training in zip(commands, telling_settings(trainings, typed), strict=True):
        own = [word for word in words if not (word in common or word.startswith(tuple(left_out)))]
        said = {word.partition("=")[0].lstrip("+~") for word in own}
        unsaid = {key: value for key, value in training.items() if key not in said}
        texts.append(" ".join([*own, as_overrides(unsaid)]).strip())
    return texts
