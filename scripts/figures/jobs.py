"""Every job, in the order in which they run."""

from scripts.figures.job import Job
from scripts.figures.reading import read_counts, read_sticker, read_strength
from scripts.measures.output import read_figures

JOBS: dict[str, Job] = {}


def add(name: str, command: str, **settings: object) -> Job:
    JOBS[name] = Job(name, command, **settings)
    return JOBS[name]


def add_run(name: str, *overrides: str, **settings: object) -> Job:
    """Add a run of mart's own command."""
    words = ["python -m mart", *overrides, "seed=0", "resume=auto", f"hydra.run.dir={name}"]
    return add(name, " ".join(words), resumes=True, **settings)


def add_measure(name: str, arguments: str, **settings: object) -> Job:
    command = f"python -m scripts.measures.{arguments} --output {name}"
    return add(name, command, read=read_figures, **settings)


def split(name: str, crops: Job) -> str:
    key = f"datamodule.{name}_dataset"
    return f"{key}.root={crops.name} {key}.annFile={crops.name}/annotations.json"


# The data


def add_crops(name: str, part: str, size: str) -> Job:
    pictures = f"hit-uav/{part} hit-uav/annotations/{part}.json"
    command = f"python -m scripts.crop_dataset {pictures} {name} --size {size}"
    return add(name, command, minutes=0.2, inputs=("hit-uav",))


TRAIN = add_crops("crops/train", "train", "320 256")
VAL = add_crops("crops/val", "val", "320 256")
SMALL = add_crops("crops/small", "val", "160 128")

# The detectors

TRAINING = f"model.training_metrics=false checkpoint_every_minutes=2 {split('train', TRAIN)}"


def add_training(name: str, settings: str, minutes: float) -> Job:
    command = f"experiment=custom test=false {settings} {TRAINING}"
    return add_run(f"train/{name}", command, minutes=minutes, needs=(TRAIN,))


def weights(detector: Job) -> str:
    return f"{detector.name}/run/weights/best.pt" if detector is YOLO else detector.name


def add_hardening(name: str, detector: Job, settings: str, minutes: float) -> Job:
    """Its own two tests are cut short, because other jobs test the detectors."""
    return add_run(
        f"train/{name}",
        f"experiment=harden weights={weights(detector)} {settings} {TRAINING}",
        f"{split('test', VAL)} datamodule.test_dataset.limit=6",
        minutes=minutes,
        needs=(detector, TRAIN, VAL),
    )


AGAINST_EPS_4 = "harden.eps=4 trainer.max_steps=250 attack.standard.max_gradients=1"
AGAINST_A_STICKER = (
    "harden.threat=patch harden.classes=[Vehicle] trainer.max_steps=200 "
    "attack.standard_patch.max_gradients=4"
)

ORDINARY = add_training("ordinary", "model.min_size=256 trainer.max_steps=900", minutes=7)
YOLO = add(
    "train/yolo", "python -m scripts.train_yolo crops train/yolo", minutes=10, needs=(TRAIN, VAL)
)
HARDENED = add_hardening("hardened", ORDINARY, AGAINST_EPS_4, minutes=9)
YOLO_HARDENED = add_hardening("yolo-hardened", YOLO, AGAINST_EPS_4, minutes=5)
STICKER_TRAINED = add_hardening("sticker-trained", ORDINARY, AGAINST_A_STICKER, minutes=8)
RESNET50 = add_training(
    "resnet50",
    "model=torchvision_faster_rcnn model.min_size=256 trainer.max_steps=300 "
    "model.optimizer.name=adamw model.optimizer.lr=1e-4",
    minutes=20,
)

# The strength of `pgd` and `standard`


def add_strength(name: str, tested: str, eps: int, minutes: float, **settings: object) -> None:
    add_run(
        f"strength/{name}-eps{eps}",
        f"experiment=custom fit=false {tested}",
        f"attack=[pgd,standard] attack.pgd.eps={eps} attack.standard.eps={eps}",
        minutes=minutes,
        read=read_strength,
        uses_standard=True,
        **settings,
    )


def short_name(detector: Job) -> str:
    return detector.name.removeprefix("train/")


def on_crops(detector: Job, pictures: int) -> str:
    limit = f"datamodule.test_dataset.limit={pictures}"
    return f"weights={weights(detector)} {split('test', VAL)} {limit}"


for detector, eps, minutes in (
    (ORDINARY, 2, 3),
    (ORDINARY, 4, 2),
    (HARDENED, 4, 4),
    (YOLO, 2, 2),
    (YOLO, 4, 2),
    (YOLO_HARDENED, 4, 2),
):
    add_strength(short_name(detector), on_crops(detector, 30), eps, minutes, needs=(detector, VAL))

DETR_ON_COCO = (
    "model=hf_detr model.min_size=256 model.max_size=384 datamodule.test_dataset.root=coco/val2017 "
    "datamodule.test_dataset.annFile=coco/annotations/instances_val2017.json "
    "datamodule.test_dataset.limit=25"
)
add_strength("detr", DETR_ON_COCO, eps=2, minutes=7, inputs=("coco",))

# Behind defences

FIXED_DEFENSES = ("blur", "median", "jpeg", "bit_depth")
INNER_DEFENSES = ("detach_inside", "numpy_inside", "saturated_logits")
RANDOM_DEFENSES = ("noise", "random_resize", "noise_jpeg_blur")

for defense in (*FIXED_DEFENSES, *INNER_DEFENSES, *RANDOM_DEFENSES):
    add_measure(
        f"defense/{defense}",
        f"defenses {ORDINARY.name} {SMALL.name} {defense} --limit 25 --min-size 128 --eps 2",
        minutes=4 if defense in RANDOM_DEFENSES else 1.5,
        needs=(ORDINARY, SMALL),
        uses_standard=True,
    )

# Stickers

for detector, threshold, minutes in (
    (ORDINARY, 0.5, 5),
    (YOLO, 0.25, 3),
    (STICKER_TRAINED, 0.5, 5),
):
    add_run(
        f"sticker/{short_name(detector)}",
        f"experiment=custom fit=false {on_crops(detector, 60)} {split('train', TRAIN)}",
        f"threshold={threshold} attack=standard_patch attack.standard_patch.classes=[Vehicle]",
        minutes=minutes,
        needs=(detector, TRAIN, VAL),
        read=read_sticker,
    )

# The time to ART's figures


def add_race(detector: Job, eps: int, art_steps: tuple[float, ...], art_minutes: float) -> None:
    """ART's runs are jobs of their own, so that a change of `standard` doesn't repeat them."""
    name = f"{short_name(detector)}-eps{eps}"
    command = f"time_to_figure {detector.name} {VAL.name} --limit 25 --eps {eps}"
    art = [
        add_measure(
            f"art/{name}-step{step}",
            f"{command} --art-step {step}",
            minutes=art_minutes,
            needs=(detector, VAL),
            timed=True,
        )
        for step in art_steps
    ]
    add_measure(
        f"race/{name}",
        f"{command} --against {' '.join(job.name for job in art)}",
        minutes=art_minutes / 3,
        needs=(detector, VAL, *art),
        uses_standard=True,
        timed=True,
    )


add_race(ORDINARY, eps=1, art_steps=(0.25, 0.5), art_minutes=6)
add_race(HARDENED, eps=4, art_steps=(1, 2), art_minutes=6)
add_race(RESNET50, eps=1, art_steps=(0.25,), art_minutes=45)

# Speed, large data, and the counts on a simulated GPU

add_measure("speed/attack", "speed attack", minutes=2.5, timed=True)
add_measure("speed/training", "speed training", minutes=4, timed=True)
add_measure("speed/map", "speed map", minutes=3, timed=True)
add_measure("scale/opening", "scale opening --pictures 118000", minutes=2, timed=True)
add_measure("scale/memory", "scale memory --pictures 50000", minutes=0.5)
add_measure("scale/intervals", "scale intervals --pictures 5000", minutes=1, timed=True)
add(
    "operators",
    "python -m scripts.count_operators --output operators",
    minutes=1,
    read=read_counts,
    uses_standard=True,
)
