# @package _global_
# A sticker on each object of some classes.
defaults:
  - override /attack: standard_patch
  - override /train_attack: stickers
  - override /val_attack: stickers

harden:
  threat: patch
  classes: null # all
  size: 0.2 # of the box's diagonal

# cli/hardening.py settles these for a command that chooses other attacks.
attack:
  standard_patch:
    classes: ${harden.classes}
    size: ${harden.size}
train_attack:
  stickers:
    classes: ${harden.classes}
    size: ${harden.size}
val_attack:
  stickers:
    classes: ${harden.classes}
    size: ${harden.size}
