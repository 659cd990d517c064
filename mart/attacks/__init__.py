"""Attacks on detectors: one loop around a threat model, an objective and a stepper.

The builders (`pgd`, `mask`, ...) take budgets in 8-bit levels, as the configs do. The classes take
them on the images' own scale of 0 to 1.
"""

from mart.attacks.base import Attack, AttackedImage
from mart.attacks.builders import (
    apgd,
    armory_patch,
    fgsm,
    mask,
    noise,
    patch,
    pgd,
    pgd_l2,
    random_patch,
    square,
    standard,
    transfer,
    universal_patch,
    universal_perturbation,
)
from mart.attacks.cascade import Cascade
from mart.attacks.corrupting import corruptions
from mart.attacks.loop import GradientAttack
from mart.attacks.objectives import (
    Fabricate,
    Mislabel,
    Objective,
    TrainingLoss,
    Vanish,
)
from mart.attacks.patches import Patch
from mart.attacks.reading import SharedObjective
from mart.attacks.scene import Scene
from mart.attacks.smooth_ap import Erode, Flood, Outrank
from mart.attacks.steppers import SignStep, Stepper
from mart.attacks.threats import BudgetError, DepthBall, FreeInMask, L2Ball, LinfBall, ThreatModel
from mart.attacks.training import TrainingAttack
from mart.attacks.universal import UniversalAttack

__all__ = [
    "Attack",
    "AttackedImage",
    "BudgetError",
    "Cascade",
    "DepthBall",
    "Erode",
    "Fabricate",
    "Flood",
    "FreeInMask",
    "GradientAttack",
    "L2Ball",
    "LinfBall",
    "Mislabel",
    "Objective",
    "Outrank",
    "Patch",
    "Scene",
    "SharedObjective",
    "SignStep",
    "Stepper",
    "ThreatModel",
    "TrainingAttack",
    "TrainingLoss",
    "UniversalAttack",
    "Vanish",
    "apgd",
    "armory_patch",
    "corruptions",
    "fgsm",
    "mask",
    "noise",
    "patch",
    "pgd",
    "pgd_l2",
    "random_patch",
    "square",
    "standard",
    "transfer",
    "universal_patch",
    "universal_perturbation",
]
