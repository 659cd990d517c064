"""The rounds of `standard`, for what the probe found and for a cap on the gradients."""

from dataclasses import dataclass, replace

from mart.attacks.probe.result import RANDOM_DRAWS, ProbeResult

# Each round's steps, and its first step as a share of eps.
_ROUNDS = ((10, 1.5), (10, 1.0), (20, 1.0), (20, 0.5))
_UNDEFENDED_STEPS = 10
_FEWEST_AVERAGED_STEPS = 20  # under a cap, a random detector gets these before it gets more draws


@dataclass(frozen=True)
class Round:
    steps: int = 0  # none in the round of queries
    share: float = 1.0
    draws: int = 1
    undefended: bool = False


def schedule(probe_result: ProbeResult, max_gradients: int | None) -> list[Round]:
    if probe_result.gradient == "absent":
        return [Round()]
    draws = RANDOM_DRAWS if probe_result.random else 1
    rounds = [Round(steps, share, draws) for steps, share in _ROUNDS]
    if probe_result.defenses:
        rounds.insert(0, Round(_UNDEFENDED_STEPS, undefended=True))
    if max_gradients is not None and max_gradients < sum(r.steps * r.draws for r in rounds):
        if probe_result.is_defended:
            rounds = _shared(rounds, max_gradients)
        else:
            rounds = _cut_short(rounds, max_gradients)
    if probe_result.gradient == "useless":
        rounds.append(Round())
    return rounds


def _cut_short(rounds: list[Round], gradients: int) -> list[Round]:
    kept = []
    for each in rounds:
        if gradients > 0:
            kept.append(replace(each, steps=min(each.steps, gradients)))
        gradients -= each.steps
    return kept


def _shared(rounds: list[Round], gradients: int) -> list[Round]:
    """Shrink all rounds alike. Cut short, they might never reach the defended detector."""
    all_steps = sum(each.steps for each in rounds)
    draws = min(max(gradients // _FEWEST_AVERAGED_STEPS, 1), rounds[-1].draws)
    steps = min(gradients // draws, all_steps)
    if steps < len(rounds):
        return [replace(each, steps=1, draws=draws) for each in rounds if not each.undefended][
            :steps
        ]
    shares = [1 + (steps - len(rounds)) * each.steps // all_steps for each in rounds]
    left, shrunk = steps - sum(shares), []
    for each, share in zip(rounds, shares, strict=True):
        if left and not each.undefended:
            share, left = share + 1, left - 1
        shrunk.append(replace(each, steps=share, draws=min(each.draws, draws)))
    return shrunk
