"""Which rounds `standard` runs, given the probe's result and a cap on the gradients."""

from dataclasses import dataclass, replace

from mart.attacks.probe.result import RANDOM_DRAWS, ProbeResult

# Each round's steps, and its first step as a share of eps.
_ROUNDS = ((6, 1.25), (6, 1.0), (6, 0.75), (6, 0.5))
# Hiding ends once the objects are lost, so only the images that hold out pay for these.
_HIDING_ROUNDS = ((10, 1.5), (10, 1.0), (20, 1.0), (20, 0.5))
_UNDEFENDED_STEPS = 4
_QUERIES = 1000
# Under a cap, a random detector gets this many steps before it gets more EOT samples in each.
_STEPS_BEFORE_EOT = 20


@dataclass(frozen=True)
class Round:
    """One run of annealed sign steps, or a search by `queries`.

    Attributes:
        first_step: The size of the first step, as a share of eps.
        eot_samples: The gradients that each step averages, on a random detector.
        undefended: Whether the gradients are those of the detector without its defences.
        blurred: Whether they are blurred. That gets past some defences, and is weaker elsewhere.
    """

    steps: int
    first_step: float = 1.0
    eot_samples: int = 1
    undefended: bool = False
    blurred: bool = False
    queries: int = 0

    @property
    def gradients(self) -> int:
        return self.steps * self.eot_samples


def schedule(
    probe_result: ProbeResult, max_gradients: int | None, *, hides: bool = False
) -> list[Round]:
    if probe_result.gradient == "absent":
        return [Round(steps=0, queries=_QUERIES)]
    eot_samples = RANDOM_DRAWS if probe_result.random else 1
    planned = _HIDING_ROUNDS if hides else _ROUNDS
    rounds = [Round(steps, first_step, eot_samples) for steps, first_step in planned]
    if probe_result.defenses:
        rounds.insert(0, Round(_UNDEFENDED_STEPS, undefended=True))
        rounds[1::2] = [replace(each, blurred=True) for each in rounds[1::2]]
    if max_gradients is not None and max_gradients < sum(each.gradients for each in rounds):
        if probe_result.is_defended:
            rounds = _scaled_down(rounds, max_gradients)
        else:
            rounds = _cut_short(rounds, max_gradients)
    if probe_result.gradient == "useless":
        # The queries do most of the work then, so their second half gets a sensitivity of its own.
        rounds += [Round(steps=0, queries=_QUERIES // 2)] * 2
    return rounds


def _cut_short(rounds: list[Round], gradients: int) -> list[Round]:
    kept = []
    for each in rounds:
        if gradients > 0:
            kept.append(replace(each, steps=min(each.steps, gradients)))
        gradients -= each.steps
    return kept


def _scaled_down(rounds: list[Round], gradients: int) -> list[Round]:
    """Shrink all rounds alike. Cut short, they might never reach the defended detector."""
    all_steps = sum(each.steps for each in rounds)
    eot_samples = min(max(gradients // _STEPS_BEFORE_EOT, 1), rounds[-1].eot_samples)
    steps = gradients // eot_samples
    if steps < len(rounds):
        defended = [each for each in rounds if not each.undefended]
        return [replace(each, steps=1, eot_samples=eot_samples) for each in defended[:steps]]

    # Each round gets one step, and its share of the others. Those that the rounding leaves over
    # go to the first defended rounds.
    shares = [1 + (steps - len(rounds)) * each.steps // all_steps for each in rounds]
    left_over = steps - sum(shares)
    scaled = []
    for each, share in zip(rounds, shares, strict=True):
        if left_over and not each.undefended:
            share += 1
            left_over -= 1
        scaled.append(replace(each, steps=share, eot_samples=min(each.eot_samples, eot_samples)))
    return scaled
