"""Install the checkout, editable, into the environment that runs this script.

    python scripts/install.py pinned|current [EXTRA ...]

The current stack breaks the torchmetrics pin on purpose, so pip can't be given the package itself.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
HELD_BACK_BY_THE_PIN = {"torchmetrics==0.6.0": "torchmetrics", "setuptools<81": "setuptools"}


def main(stack: str, *extras: str) -> None:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    wanted = list(project["dependencies"])
    for extra in extras:
        wanted += project["optional-dependencies"][extra]
    if stack == "current":
        wanted = [HELD_BACK_BY_THE_PIN.get(requirement, requirement) for requirement in wanted]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    constraints = CHECKOUT / "constraints" / f"{stack}.txt"
    subprocess.run([*pip, "--constraint", str(constraints), *wanted], check=True)
    subprocess.run([*pip, "--no-deps", "--editable", str(CHECKOUT)], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
