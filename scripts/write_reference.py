"""Write docs/reference.md from the public names' signatures and docstrings.

python -m scripts.write_reference
"""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MODULES = ("mart", "mart.attacks", "mart.detectors", "mart.data", "mart.metrics")
# The classes whose methods a user calls. Those of the others are for subclasses.
METHODS = {
    "Results": ("load", "show"),
    "Attack": ("__call__", "run"),
    "UniversalAttack": ("fit",),
    "DetectionMetric": ("update", "compute"),
}
INTRODUCTION = """# Python reference

`python -m scripts.write_reference` makes this page from the docstrings. For a start, read
[Testing a detector from Python](python.md). An attack's `**search` and `**settings` are the keys
that [Attacks](attacks.md) lists."""


def reference() -> str:
    parts, seen = [INTRODUCTION], set()
    for module in map(import_module, MODULES):
        parts += [f"## {module.__name__}", markdown(module.__doc__)]
        members = {name: getattr(module, name) for name in module.__all__ if name not in seen}
        seen |= members.keys()
        for wanted in (inspect.isfunction, inspect.isclass):
            for name in (name for name, member in members.items() if wanted(member)):
                parts += entry(name, members[name])
                for method in METHODS.get(name, ()):
                    parts += entry(f"{name}.{method}", getattr(members[name], method))
    return "\n\n".join(parts) + "\n"


def entry(name: str, member: Any) -> Iterator[str]:
    # A dataclass without a docstring gets its signature for one.
    if member.__doc__ and not member.__doc__.startswith(f"{name}("):
        listed = ", ".join(arguments(member))
        yield f"**`{name}`**" + (f" `({listed})`" if listed else "")
        yield markdown(member.__doc__)


def arguments(member: Any) -> Iterator[str]:
    """Give the names and the plain defaults, without the annotations."""
    function = member.__init__ if inspect.isclass(member) else member
    if not getattr(function, "__module__", "").startswith("mart"):
        return
    has_star = False
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not has_star:
            yield "*"
        has_star |= each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL)
        name = str(each.replace(annotation=each.empty, default=each.empty))
        is_plain = isinstance(each.default, bool | int | float | str | None)
        if each.default is not each.empty:
            yield f"{name}={each.default!r}" if is_plain else f"{name}=..."
        elif name != "self":
            yield name


def markdown(docstring: str | None) -> str:
    """Turn the indented entries under `Args:` and its like into a list."""
    text = re.sub(r"^    (\w[\w, ]*): ", r"- `\1`: ", inspect.cleandoc(docstring or ""), flags=re.M)
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.M)
    text = re.sub(r"^Returns:\n +", "- Returns: ", text, flags=re.M)
    return re.sub(r"^ +", "  ", text.replace("Raises:\n- ", "- Raises "), flags=re.M)


if __name__ == "__main__":
    PAGE.write_text(reference())
