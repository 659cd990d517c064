"""Commands that were written for Intel's MART, or for an earlier release."""

import re

from mart.cli.arguments import Arguments, key_of
from mart.errors import UserError

# The first pattern found in an override decides. `{}` is the override's value.
_NEW_SPELLINGS = {
    r"(input_adv|adversary).*\.optimizer\.lr=": "attack.mask.step_size={}",
    r"(input_adv|adversary).*\.max_iters=": "attack.mask.steps={}",
    r"(input_adv_training|train_adversary)\S*=": "train_attack=mask, or train_attack=pgd",
    r"(input_adv_validation|val_adversary)\S*=": "val_attack=mask, or val_attack=pgd",
    r"=object_detection_mask_adversary_missed$": "attack=mask attack.mask.objective=vanish",
    r"(input_adv_test|adversary_connector)\S*=|=object_detection_mask_adversary$": "attack=mask",
    r"model\.(\S*\.weights_fpath|load_state_dict\S*)=": "weights={}",
    r"datamodule\.world_size=": "trainer=ddp trainer.devices={}; the world size follows from it",
}


def refuse_old_spellings(overrides: list[str]) -> None:
    advice = []
    for override in overrides:
        key, value = key_of(override), override.partition("=")[2]
        # A path in a value may hold any of these words.
        visible = f"{key}={value if key.startswith('attack') else ''}"
        matches = [new for old, new in _NEW_SPELLINGS.items() if re.search(old, visible)]
        if matches:
            advice.append(f"{key} is a key of Intel's MART. Here, write {matches[0].format(value)}")
    if advice:
        raise UserError("\n".join(advice))


def with_the_demos_first_attacks(arguments: Arguments) -> Arguments:
    """The demo of release 0.1.0 ran `pgd` and `mask`, and a command that names them still does."""
    names_them = any(
        re.search(r"(\battack\.|test_metrics/)(pgd|mask)\b", w) for w in arguments.overrides
    )
    is_new_demo = arguments.value_of("experiment") == "demo" and arguments.value_of("resume") in (
        None,
        "auto",
        "null",
    )
    if is_new_demo and names_them and arguments.value_of("attack") is None:
        return Arguments(["attack=[pgd,mask]", *arguments.overrides], arguments.flags)
    return arguments
