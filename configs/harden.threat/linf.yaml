# @package _global_
# A change of every pixel, by up to eps of 255 levels.
defaults:
  - override /attack: [standard, fgsm]
  - override /train_attack: fgsm
  - override /val_attack: pgd

harden:
  threat: linf
  eps: 4

# cli/hardening.py settles these for a command that chooses other attacks.
attack:
  standard:
    eps: ${harden.eps}
  fgsm:
    eps: ${harden.eps}
train_attack:
  fgsm:
    eps: ${harden.eps}
val_attack:
  pgd:
    eps: ${harden.eps}
    steps: 5 # a single step can't see catastrophic overfitting
