"""The `attacks` that `mart.evaluate` is given, as the rows and parts of a test."""

import re
from collections.abc import Mapping
from dataclasses import replace

from mart.attacks import Attack
from mart.attacks.aim import Aim
from mart.attacks.declared import declared_settings
from mart.attacks.methods.transfer import Transfer
from mart.detectors import as_detector
from mart.detectors.adapters.float32 import in_float32
from mart.errors import UserError
from mart.evaluation.chosen import (
    ChosenAttack,
    require_attack_name,
    require_objects,
    with_matched_controls,
    with_own_controls,
)
from mart.evaluation.parts import has_views, in_parts
from mart.evaluation.splits import Split
from mart.storage.keys import EFFORT_KEYS
from mart.storage.results import Settings

# Ends the names that the command would give to one attack's budgets and efforts.
_VARIANT = re.compile(rf"(?<=.)(_(eps|size|{'|'.join(EFFORT_KEYS)})[\d.]+)+$")


def choose(
    attacks: Mapping[str, Attack] | None, save_images: int, *, has_fit_data: bool
) -> dict[str, ChosenAttack]:
    """Check the caller's attacks, as far as that takes neither the model nor the data."""
    example = 'attacks={"pgd": mart.attacks.pgd(eps=2)}'
    if not isinstance(attacks, Mapping | None):
        raise UserError(f"attacks must give each attack a name, as in {example}.")
    chosen = {}
    for name, attack in (attacks or {}).items():
        require_attack_name(repr(name), name)
        if not isinstance(attack, Attack):
            raise UserError(f"attacks[{name!r}] is no attack. Call its builder, as in {example}.")
        if isinstance(attack, Transfer) and callable(attack.surrogate):
            attack = replace(attack, surrogate=in_float32(as_detector(attack.surrogate)))
        each_part_saves = attack.parts() and not has_views(attack)
        chosen[name] = ChosenAttack(
            attack=attack,
            family=_VARIANT.sub("", name),
            settings=_plain_settings(attack),
            save_images=min(save_images, 1) if each_part_saves else save_images,
        )
        if chosen[name].fits_on == "training" and not has_fit_data:
            raise UserError(
                f"attacks[{name!r}] has no picture yet. Give fit_data=, with other images than "
                "those it is scored on, or give the attack a file=."
            )
    return with_matched_controls(chosen)


def as_tested(
    chosen: Mapping[str, ChosenAttack], threshold: float, test: Split, training: Split | None
) -> dict[str, ChosenAttack]:
    """Aim each attack, let it refuse the data, and give its parts and those of its controls."""
    aim = Aim(threshold, tuple(test.class_names))
    aimed = {name: replace(each, attack=each.attack.aimed(aim)) for name, each in chosen.items()}
    require_objects([each.attack for each in aimed.values()], test, "the test data")
    if training is not None:
        to_fit = [each.attack for each in aimed.values() if each.fits_on == "training"]
        require_objects(to_fit, training, "the training data")
    return in_parts(with_own_controls(aimed))


def _plain_settings(attack: Attack) -> Settings:
    """What its builder was given, as far as `results.json` can hold it."""
    eps = attack.describe().eps
    settings = declared_settings(attack) or ({} if eps is None else {"eps": eps})
    return {key: value for key, value in settings.items() if isinstance(value, int | float | str)}
