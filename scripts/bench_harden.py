"""Set `experiment=harden` beside simpler trainings that get the same time.

    python -m scripts.bench_harden WEIGHTS CROPS OUTPUT --steps 250
    python -m scripts.bench_harden WEIGHTS CROPS OUTPUT --patch Vehicle --threshold 0.25

CROPS has `train` and `val` from `scripts.crop_dataset`. Each row is a run of the command in OUTPUT,
so the script goes on where it was stopped. No row has a validation split. With `--patch`, the
threat is `standard_patch` on that class, and `defense=lgs` takes the place of the other trainings.
"""

import argparse
import json
import os
import time
from pathlib import Path

from pytorch_lightning import Callback, Trainer

from mart.__main__ import main as mart
from scripts.turns import Row

EPS = 4
TRIAL_STEPS = 30
STEP_FILE = "step_seconds.txt"
TIMER = "+callbacks.timer._target_=scripts.bench_harden.StepTimer"
# The model's own optimizer and the usual batch.
FGSM = ["train_attack=fgsm", f"train_attack.fgsm.eps={EPS}", "train_attack.fgsm.warmup_steps=30"]
SIMPLER = {"fgsm": [*FGSM, "model.hardening_lr=null"], "fine-tuning": []}


def run(folder: Path, *overrides: str) -> Row:
    if not (folder / "results.json").is_file():
        code = mart([*overrides, "resume=auto", f"hydra.run.dir={folder}"])
        if code:
            raise SystemExit(code)
    return results_in(folder)


def results_in(folder: Path) -> Row:
    return json.loads((folder / "results.json").read_text())


class StepTimer(Callback):
    """Notes the CPU time of a mean step, which other work on the machine hardly changes."""

    def on_train_start(self, trainer: Trainer, pl_module: object) -> None:
        self.first_step, self.start = trainer.global_step, time.process_time()

    def on_train_end(self, trainer: Trainer, pl_module: object) -> None:
        seconds = (time.process_time() - self.start) / (trainer.global_step - self.first_step)
        Path(trainer.default_root_dir, STEP_FILE).write_text(str(seconds))


def step_seconds(training: Path) -> float:
    return float((training / STEP_FILE).read_text())


def print_row(name: str, results: Row, keys: list[str], **facts: float) -> None:
    figures = {
        key: [results[part].get(f"test_metrics/{key}") for part in ("metrics", "intervals")]
        for key in keys
    }
    print("ROW", json.dumps({"row": name, **facts, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("weights", "crops", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int, default=250, help="of experiment=harden")
    parser.add_argument("--images", type=int, default=40, help="to test on")
    parser.add_argument("--patch", metavar="CLASS")
    parser.add_argument("--threshold", type=float, default=0.5)
    parser.add_argument("overrides", nargs="*", help="for every run, such as trainer=gpu")
    options = parser.parse_intermixed_args()
    os.environ["YOLO_OFFLINE"] = "true"

    output, given = options.output, f"weights={options.weights}"
    common = [f"threshold={options.threshold}", f"datamodule.test_dataset.limit={options.images}"]
    for split, folder in (("train", options.crops / "train"), ("test", options.crops / "val")):
        common += [f"datamodule.{split}_dataset.root={folder}"]
        common += [f"datamodule.{split}_dataset.annFile={folder / 'annotations.json'}"]
    common += options.overrides
    threat, keys = [f"harden.eps={EPS}"], ["map", "recall", "standard/map", "fgsm/map"]
    if options.patch:
        threat = ["harden.threat=patch", f"harden.classes=[{options.patch}]"]
        keys = ["map", f"recall_per_class/{options.patch}", "false_per_image"]
        keys += [f"standard_patch/{each}" for each in (*keys[1:], "lost_rate", "grey/lost_rate")]

    training = [given, "model.training_metrics=false", TIMER, *common]
    length = f"trainer.max_steps={options.steps}"
    hardened = run(output / "harden", "experiment=harden", *threat, *training, length)
    seconds = options.steps * step_seconds(output / "harden" / "training")
    print_row("none", results_in(output / "harden" / "before"), keys)
    print_row("harden", hardened, keys, steps=options.steps, seconds=seconds)

    test = ["experiment=custom", "fit=false", *common]
    if options.patch:
        attack = "attack=standard_patch", f"attack.standard_patch.classes=[{options.patch}]"
        print_row("lgs", run(output / "lgs", *test, given, "defense=lgs", *attack), keys)
        return
    test += ["attack=[standard,fgsm]", f"attack.standard.eps={EPS}", f"attack.fgsm.eps={EPS}"]
    for name, recipe in SIMPLER.items():
        command = ["experiment=custom", "test=false", *training, *recipe]
        # The learning rate's schedule needs the length beforehand, so a short trial times a step.
        trial = [each for each in command if "warmup_steps" not in each]
        run(output / name / "trial", *trial, f"trainer.max_steps={TRIAL_STEPS}")
        steps, trained = (
            round(seconds / step_seconds(output / name / "trial")),
            output / name / "run",
        )
        run(trained, *command, f"trainer.max_steps={steps}")
        tested = run(output / name / "test", *test, f"weights={trained}")
        print_row(name, tested, keys, steps=steps, seconds=steps * step_seconds(trained))


if __name__ == "__main__":
    main()
