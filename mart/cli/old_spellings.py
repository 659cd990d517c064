"""Refuse keys that mart doesn't have but that users are likely to type, and say what to write."""

import re

from mart.cli.arguments import key_of
from mart.errors import UserError

# The keys of Intel's MART. The first pattern found in an override decides. `{}` is its value.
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
_VERSION_OF_STANDARD = re.compile(r"(train_|val_)?attack\.standard\.version")


def refuse_old_spellings(overrides: list[str]) -> None:
    advice = []
    for override in overrides:
        key, value = key_of(override), override.partition("=")[2]
        # A path in a value may hold any of these words.
        visible = f"{key}={value if key.startswith('attack') else ''}"
        matches = [new for old, new in _NEW_SPELLINGS.items() if re.search(old, visible)]
        if matches:
            advice.append(f"{key} is a key of Intel's MART. Here, write {matches[0].format(value)}")
        elif _VERSION_OF_STANDARD.fullmatch(key):
            advice.append(
                f"{key} is no setting: mart has one version of standard, which the results record. "
                "Remove the key. To run another version, install the release of mart that had it."
            )
    if advice:
        raise UserError("\n".join(advice))
