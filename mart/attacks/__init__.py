"""Attacks on detectors: a builder for each `attack=` name, and the classes to make others from.

A gradient attack is one loop around a threat model, an objective and a stepper. The builders
(`pgd`, `mask`, ...) take budgets in 8-bit levels, as the configs do. The classes take them on the
images' own scale of 0 to 1.
"""

from mart.attacks.aim import Aim
from mart.attacks.base import Attack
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
    transfer,
    universal_patch,
    universal_perturbation,
)
from mart.attacks.methods.cascade import Cascade
from mart.attacks.methods.corruptions import corruptions
from mart.attacks.methods.gradient import GradientAttack
from mart.attacks.methods.standard.attack import standard
from mart.attacks.methods.standard_patch.attack import standard_patch
from mart.attacks.methods.stickers import stickers
from mart.attacks.methods.universal import UniversalAttack
from mart.attacks.objectives.base import Objective, SharedObjective
from mart.attacks.objectives.classic import Fabricate, Mislabel, TrainingLoss, Vanish
from mart.attacks.objectives.hide import Hide
from mart.attacks.objectives.smooth_ap import Erode, Flood, Outrank
from mart.attacks.scene import Scene
from mart.attacks.steppers import SignStep, Stepper
from mart.attacks.threats.balls import L2Ball, LinfBall
from mart.attacks.threats.base import BudgetError, ThreatModel
from mart.attacks.threats.depth import DepthBall
from mart.attacks.threats.mask import FreeInMask
from mart.attacks.threats.patches import Patch
from mart.attacks.training import TrainingAttack

# These are also the names that a stored config may build without `trust_code`.
__all__ = [
    "Aim",
    "Attack",
    "BudgetError",
    "Cascade",
    "DepthBall",
    "Erode",
    "Fabricate",
    "Flood",
    "FreeInMask",
    "GradientAttack",
    "Hide",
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
    "standard_patch",
    "stickers",
    "transfer",
    "universal_patch",
    "universal_perturbation",
]
