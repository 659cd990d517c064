"""The command line, before Hydra sees it."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

from mart.assembly.job import CONFIGS
from mart.storage.privacy import with_home

_FOLDER_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
_CONFIG_FLAGS = (*_FOLDER_FLAGS, "--config-name", "-cn")
_QUESTIONS = ["--help", "-h", "--hydra-help", "--cfg", "-c", "--info", "-i", "--version"]
_QUESTIONS += ["--shell-completion", "-sc"]
OPTIONAL_GROUPS = ("attack", "train_attack", "val_attack", "defense", "callbacks", "logger")


@dataclass
class Arguments:
    """The words of a command, sorted into `key=value` overrides and flags with their values.

    Hydra's parser takes no override that follows a flag, so it gets all the overrides first.
    """

    overrides: list[str]
    flags: list[str]

    @classmethod
    def parse(cls, given: list[str]) -> Self:
        arguments = cls([], [])
        # A stored command has `~` for the home folder, which no shell expands after `key=`.
        for previous, word in pairwise(["", *with_home(given)]):
            takes_value = previous in (*_CONFIG_FLAGS, "--cfg", "-c", "--package", "-p")
            if word.startswith("-") or takes_value or (previous in _QUESTIONS and "=" not in word):
                arguments.flags.append(word)
            elif key_of(word) in OPTIONAL_GROUPS and word.endswith(("=null", "=none")):
                arguments.overrides.append(f"{key_of(word)}=[]")
            else:
                arguments.overrides.append(word)
        return arguments

    def value_of(self, key: str) -> str | None:
        """Give the last value that the command gives a key, without its quotes."""
        values = [word.partition("=")[2] for word in self.overrides if key_of(word) == key]
        if not values:
            return None
        is_quoted = len(values[-1]) > 1 and values[-1][0] == values[-1][-1] in "'\""
        return values[-1][1:-1] if is_quoted else values[-1]

    @property
    def only_asks(self) -> bool:
        """Whether Hydra will print something, such as the help, and run nothing."""
        return self._has_flag(*_QUESTIONS)

    @property
    def is_sweep(self) -> bool:
        is_asked = self._has_flag("-m", "--multirun") or self.value_of("hydra.mode") == "MULTIRUN"
        return is_asked and not self.only_asks

    @property
    def resumes_a_run(self) -> bool:
        """Whether `resume=` names a run, whose stored config is then the base of this one."""
        return self.value_of("resume") not in (None, "auto", "null")

    @property
    def names_config(self) -> bool:
        return self._has_flag("--config-name", "-cn")

    @property
    def config_flags(self) -> list[str]:
        """The flags that one job of a sweep needs if it is run alone."""
        return [flag for flag in self.flags if flag not in ("-m", "--multirun")]

    @property
    def config_folders(self) -> list[Path]:
        """Where the user's own YAML files are."""
        words = [part for flag in self.flags for part in flag.split("=", 1)]
        folders = [word for previous, word in pairwise(words) if previous in _FOLDER_FLAGS]
        searched = (self.value_of("hydra.searchpath") or "").strip("[]").split(",")
        folders += [each.strip(" '\"").removeprefix("file://") for each in searched if each]
        return [Path(folder) for folder in folders]

    def _has_flag(self, *names: str) -> bool:
        return any(flag.partition("=")[0] in names for flag in self.flags)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def list_experiments() -> str:
    lines = ["Choose an experiment=, or resume= a run. The experiments:"]
    for path in sorted((CONFIGS / "experiment").glob("*.yaml")):
        summary = path.read_text().splitlines()[1].removeprefix("# ")
        lines += [f"  {path.stem}", f"      {summary}"]
    return "\n".join([*lines, "For example: python -m mart experiment=demo"])
