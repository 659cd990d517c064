"""What `standard` records of the calibration set after each round, and what it concludes."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import count

from torch import Tensor

from mart.attacks.fitting import State
from mart.attacks.objectives.sensitivity import MatchedDetections, concatenated
from mart.metrics.precision_recall import map_of_hits

_FEW_OBJECTS = 10  # in a class, on average
_LITTLE_MAP = 0.1


@dataclass(frozen=True)
class CalibrationSample(MatchedDetections):
    """The detections in one image after one round. The image is known by its `seed`."""

    seed: Tensor


def samples_to_state(rounds: Sequence[Sequence[CalibrationSample]]) -> State:
    """Name each tensor `<round>/<image>/<field>`."""
    state: State = {}
    for number, samples in enumerate(rounds):
        for image, sample in enumerate(samples):
            state |= {f"{number}/{image}/{key}": tensor for key, tensor in vars(sample).items()}
    return state


def samples_from_state(state: State) -> list[list[CalibrationSample]]:
    keys = [each.name for each in fields(CalibrationSample)]
    rounds: list[list[CalibrationSample]] = []
    for number in count():
        images = sum(name.startswith(f"{number}/") for name in state) // len(keys)
        if not images:
            break
        samples = []
        for image in range(images):
            tensors = {key: state[f"{number}/{image}/{key}"] for key in keys}
            samples.append(CalibrationSample(**tensors))
        rounds.append(samples)
    return rounds


def sensitivity_is_unreliable(detections: MatchedDetections) -> bool:
    """With few objects in each class and little `map` left, the estimate shows no way on."""
    objects = detections.objects
    has_few_objects = len(objects) < _FEW_OBJECTS * len(objects.unique())
    return has_few_objects and set_map([detections]) < _LITTLE_MAP


def choose_rounds(rounds: Sequence[Sequence[MatchedDetections]]) -> list[int]:
    """Choose a round for each image, so that the set is left with the least `map`.

    This is a coordinate descent that takes in one more round at a time, so a further round never
    leaves more.

    Args:
        rounds: For each round, the detections in every image of the set.
    """

    def map_left(choice: list[int]) -> float:
        return set_map([rounds[number][image] for image, number in enumerate(choice)])

    images = len(rounds[0])
    choice = [0] * images
    least = map_left(choice)
    for newest in range(1, len(rounds)):
        value = map_left([newest] * images)
        if value <= least:
            choice, least = [newest] * images, value
        for image in range(images):
            for number in range(newest + 1):
                if least == 0 or number == choice[image]:
                    continue
                trial = choice.copy()
                trial[image] = number
                value = map_left(trial)
                if value < least:
                    choice, least = trial, value
    return choice


def set_map(images: Sequence[MatchedDetections]) -> float:
    """COCO's `map` of these images together."""
    found = concatenated(images)
    return map_of_hits(
        found.labels.numpy(), found.logits.numpy(), found.hits.numpy(), found.objects.numpy()
    )
