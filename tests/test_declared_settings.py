"""The public settings by which a journal knows an attack."""

import copy
import inspect
import json
from dataclasses import replace

import pytest
import torch
import yaml

from mart import attacks
from mart.assembly.objects import create, without
from mart.attacks.declared import declared_settings, journal_settings
from mart.attacks.settings import SearchSettings
from tests.helpers import CHECKOUT
from tests.tiny import Tiny, picture

CONFIGS = sorted((CHECKOUT / "configs" / "attack").glob("*.yaml"))
CONFIGS = [path for path in CONFIGS if path.stem != "transfer"]  # which needs a surrogate


@pytest.mark.parametrize("path", CONFIGS, ids=lambda p: p.stem)
def test_a_config_and_its_builder_declare_every_setting_alike(path):
    config = without(yaml.safe_load(path.read_text())[path.stem], "save_images")
    declared = declared_settings(getattr(attacks, path.stem)())
    assert json.dumps(declared_settings(create("attack", config)), sort_keys=True) == json.dumps(
        declared, sort_keys=True
    )
    takes = set(inspect.signature(getattr(attacks, declared["builder"])).parameters)
    if "search" in takes:
        takes |= SearchSettings.__annotations__.keys()
    if path.stem in ("standard", "standard_patch"):
        takes.add("version")  # which is no setting, but keeps the journals of two versions apart
    if path.stem == "universal_patch":
        takes.add("revision")
    if path.stem in ("square", "standard", "universal_patch"):
        takes.discard("objective")  # as `classes`, it is declared only where it is set
    takes.discard("width_cm")  # which changes only the print
    assert declared.keys() - {"builder", "picture"} == takes - {"search", "file", "classes"}


def test_equal_numbers_are_spelled_alike():
    whole, real = (declared_settings(attacks.pgd(eps=eps)) for eps in (8, 8.0))
    assert json.dumps(whole) == json.dumps(real)


def test_each_corruption_declares_itself():
    part = attacks.corruptions().parts()["fog/2"]
    assert declared_settings(part) == {
        "builder": "corruptions",
        "kinds": ["fog"],
        "severities": [2],
    }


def test_objects_stay_as_they_are():
    surrogate, attack = Tiny(), attacks.universal_patch(steps=1)
    assert declared_settings(attacks.transfer(surrogate=surrogate))["surrogate"] is surrogate
    image, target = picture(0)
    attack.fit(Tiny(), iter([([image], [target])]), device=torch.device("cpu"))
    assert declared_settings(attack)["picture"] is attack.picture


def test_a_changed_or_hand_made_attack_declares_nothing():
    longer, wider, softer = attacks.pgd(), attacks.pgd(), attacks.pgd(objective="outrank")
    assert declared_settings(copy.deepcopy(softer)) == declared_settings(softer)
    longer.steps = 11
    wider.threat.radius *= 2
    softer.objective.softness = 1
    hand_made = attacks.Cascade([attacks.pgd()])
    for attack in (longer, wider, softer, hand_made, replace(attacks.pgd(), steps=2)):
        assert declared_settings(attack) is None


def test_a_cascade_is_known_by_its_members():
    built, by_hand = attacks.pgd(), replace(attacks.pgd(), steps=2)
    expected = {"cascade": [declared_settings(built), by_hand]}
    assert journal_settings(attacks.Cascade([built, by_hand])) == expected


def test_a_changed_cascade_stands_for_itself():
    narrower = attacks.Cascade([attacks.pgd()])
    narrower.threat = attacks.LinfBall(4 / 255)
    subclassed = type("Own", (attacks.Cascade,), {})([attacks.pgd()])
    for attack in narrower, subclassed:
        assert journal_settings(attack) is attack
