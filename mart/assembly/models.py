"""The models that come with mart, as their files in `configs/model` describe them."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

_PACKAGE = Path(__file__).resolve().parents[1]
_FOLDER = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs" / "model"


def shipped_model(name: str | None) -> dict[str, Any] | None:
    """Give the settings of `model=name`, or None if mart has no such model."""
    if name not in [path.stem for path in _FOLDER.glob("*.yaml")]:
        return None
    own: Any = OmegaConf.load(_FOLDER / f"{name}.yaml")
    bases: Any = [shipped_model(base) for base in own.pop("defaults", []) if base != "_self_"]
    merged: Any = OmegaConf.to_container(OmegaConf.merge(*bases, own))
    return dict(merged)
