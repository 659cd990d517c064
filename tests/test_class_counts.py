"""A fit on a sample of the test set learns the class counts of the whole set."""

import torch

import mart
from mart.attacks import LinfBall
from mart.attacks.fitting import FittedAttack
from mart.data import CocoDetection
from tests.tiny import CLASSES, Tiny, picture, write_pictures


class Counting(FittedAttack):
    """Learns the class counts, and changes no pixel."""

    fits_on = "calibration"

    def __init__(self):
        self.threat = LinfBall(8 / 255)
        self.counts = None

    @property
    def is_fitted(self):
        return self.counts is not None

    def fit_on(self, context):
        self.counts = torch.tensor(context.calibration_set.class_counts)

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]

    def artifacts(self):
        return {"counts.txt": lambda: str(self.counts.tolist()).encode()}

    def search(self, detector, scene, stats):
        yield from ()
        return self.threat.quantize(torch.zeros_like(scene.colours), scene)


def counts_learned(data, folder, **options):
    mart.evaluate(Tiny(), data, {"own": Counting()}, output_dir=folder, **options)
    return (folder / "attacks/own/counts.txt").read_text()


def test_a_new_label_outside_the_sample_is_fitted_anew(tmp_path):
    samples = [picture(number) for number in range(25)]  # the sample lacks the last one
    assert counts_learned(samples, tmp_path) == "[0, 25, 25]"
    samples[-1][1]["labels"] = torch.tensor([1, 1])
    assert counts_learned(samples, tmp_path) == "[0, 26, 24]"


def test_without_labels_the_samples_detections_are_scaled_to_the_whole_set(tmp_path):
    root, _ = write_pictures(tmp_path / "pictures", range(30))
    data = CocoDetection(root, unlabelled=True)
    assert counts_learned(data, tmp_path / "run", class_names=CLASSES) == "[0, 30, 30]"
