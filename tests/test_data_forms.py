"""Data in each form that Python users hold gives the clean form's figures, or names the cause."""

import itertools
import json
import tempfile
from dataclasses import dataclass, field
from functools import cache
from operator import itemgetter
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from omegaconf import OmegaConf
from PIL import ExifTags, Image, ImageOps
from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset
from torchvision import datasets, transforms, tv_tensors
from torchvision.datasets import wrap_dataset_for_transforms_v2 as wrap
from torchvision.ops import box_convert
from torchvision.transforms import v2

import mart
from mart import attacks
from mart.errors import UserError
from mart.evaluation.forms.containers import Container
from mart.evaluation.intervals import Bootstrap
from mart.pixels import to_array, to_levels
from tests.tiny import CLASSES, Tiny, picture

NOTHING = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}


def sample(number):
    """Picture 2 has no objects, and picture 3 only one."""
    image, target = picture(number + 1)
    kept = {2: 0, 3: 1}.get(number, 2)
    return image, {"boxes": target["boxes"][:kept], "labels": target["labels"][:kept]}


SAMPLES = [sample(number) for number in range(5)]


@pytest.fixture(autouse=True)
def no_resamples(monkeypatch):
    monkeypatch.setattr("mart.evaluation.call.Bootstrap", lambda: Bootstrap(resamples=0))


def figures(data, names=CLASSES, model=None):
    """The attack starts at random, so each image's seed must be the same too."""
    chosen = {"pgd": attacks.pgd(steps=2)}
    return mart.evaluate(model or Tiny(), data, chosen, class_names=names).metrics


@cache
def clean():
    found = figures(SAMPLES)
    assert 0 < found["test_metrics/pgd/map"] < found["test_metrics/map"]
    return found


def array(image):
    return to_array(to_levels(image))


def pil(image):
    return Image.fromarray(array(image))


def images(change):
    return [(change(image), target) for image, target in SAMPLES]


def targets(change):
    return [(image, change(target)) for image, target in SAMPLES]


def labels(change):
    return targets(lambda target: target | {"labels": change(target["labels"])})


def empty_as(target):
    return [*SAMPLES[:2], (SAMPLES[2][0], target), *SAMPLES[3:]]


def named(numbers):
    return [CLASSES[number - 1] for number in numbers.tolist()]


def having(samples, **attributes):
    return type("Listed", (list,), attributes)(samples)


def read_only(image):
    return np.frombuffer(array(image).tobytes(), np.uint8).reshape(24, 32, 3)


def rgba(image, alpha=255):
    with_alpha = pil(image)
    with_alpha.putalpha(alpha)
    return with_alpha


def xywh(target):
    return box_convert(target["boxes"], "xyxy", "xywh").tolist()


def coco_objects(target):
    pairs = zip(xywh(target), target["labels"].tolist(), strict=True)
    return [{"bbox": box, "category_id": label} for box, label in pairs]


def zipped(batch):
    return tuple(zip(*batch, strict=True))


def stacking(batch):
    return torch.stack([image for image, _ in batch]), [target for _, target in batch]


def as_dict(batch):
    pixels, truths = stacking(batch)
    renamed = [{"boxes": each["boxes"], "class_labels": each["labels"]} for each in truths]
    return {"pixel_values": pixels, "labels": renamed}


def counting_from_one(batch):
    for _, target in batch:
        target["labels"] += 1
    return zipped(batch)


def into_one_buffer():
    buffer = np.zeros((24, 32, 3), np.uint8)
    for image, target in SAMPLES:
        buffer[:] = array(image)
        yield buffer, target


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


@dataclass
class Detections:
    """The fields that supervision documents."""

    xyxy: np.ndarray
    confidence: np.ndarray | None = None
    class_id: np.ndarray | None = None
    data: dict = field(default_factory=dict)


def supervision(target):
    return Detections(target["boxes"].numpy(), class_id=target["labels"].numpy() - 1)


def turned(first):
    """Labels for the names in the other order."""
    return labels(lambda numbers: 2 + first - numbers)


BACKWARDS = CLASSES[::-1]
EXTRA = [picture(30), *SAMPLES]
SAME = {
    "array": lambda: images(array),
    "array of floats": lambda: images(lambda image: array(image).astype(np.float32) / 255),
    "array of float64": lambda: images(lambda image: array(image) / 255),
    "array with channels first": lambda: images(lambda image: to_levels(image).numpy()),
    "view of BGR": lambda: images(lambda image: array(image.flip(0))[..., ::-1]),
    "read-only array": lambda: images(read_only),
    "tensor with channels last": lambda: images(lambda image: image.permute(1, 2, 0)),
    "batch axis": lambda: images(lambda image: image[None]),
    "batch axis of an array": lambda: images(lambda image: array(image)[None]),
    "tv_tensors.Image": lambda: images(lambda image: tv_tensors.Image(to_levels(image))),
    "RGBA picture": lambda: images(lambda image: rgba(image, 128)),
    "RGBA array": lambda: images(lambda image: np.array(rgba(image))),
    "RGBA floats": lambda: images(lambda image: transforms.ToTensor()(rgba(image))),
    "one of RGBA floats": lambda: [
        *SAMPLES[:4],
        (transforms.ToTensor()(rgba(SAMPLES[4][0])), SAMPLES[4][1]),
    ],
    "names": lambda: labels(named),
    "array of names": lambda: labels(lambda numbers: np.array(named(numbers))),
    "float labels": lambda: labels(lambda numbers: numbers.float()),
    "column of labels": lambda: labels(lambda numbers: numbers[:, None].numpy()),
    "list of tensors": lambda: targets(lambda each: {key: list(each[key]) for key in each}),
    "view of boxes": lambda: targets(
        lambda each: each | {"boxes": each["boxes"].flip(1).numpy()[:, ::-1]}
    ),
    "classes from 0": lambda: having(turned(0), classes=BACKWARDS),
    "classes from 1": lambda: having(turned(1), classes=BACKWARDS),
    "classes with background": lambda: having(turned(1), classes=["background", *BACKWARDS]),
    "class_names from 0": lambda: having(turned(0), class_names=BACKWARDS),
    "class_names with background": lambda: having(
        turned(1), class_names=["__background__", *BACKWARDS]
    ),
    "class_names with a plain background": lambda: having(
        turned(1), class_names=["background", *BACKWARDS]
    ),
    "class_names from a config": lambda: having(turned(1), class_names=OmegaConf.create(BACKWARDS)),
    "labels one above their dict": lambda: having(turned(1), class_to_idx={"green": 0, "red": 1}),
    "names by label": lambda: having(turned(0), names=dict(enumerate(BACKWARDS))),
    "array of classes": lambda: having(turned(1), classes=np.array(BACKWARDS)),
    "names from JSON": lambda: having(turned(0), id2label={"0": "green", "1": "red"}),
    "labels by name": lambda: having(turned(4), class_to_idx={"red": 5, "green": 4}),
    "names of files": lambda: having(SAMPLES, names=[f"{number}.png" for number in range(5)]),
    "empty dict": lambda: empty_as({}),
    "empty list": lambda: empty_as([]),
    "None": lambda: empty_as(None),
    "only an id": lambda: empty_as({"image_id": 2}),
    "empty lists": lambda: empty_as({"boxes": [], "labels": []}),
    "empty of another shape": lambda: empty_as({"boxes": np.zeros((1, 0)), "labels": [[]]}),
    "empty boxes alone": lambda: empty_as({"boxes": []}),
    "boxes of None": lambda: empty_as({"boxes": None, "labels": None}),
    "ids as tensors": lambda: [
        (image, target | {"image_id": torch.tensor([number])})
        for number, (image, target) in enumerate(SAMPLES)
    ],
    "COCO's objects": lambda: targets(coco_objects),
    "COCO's objects in a dict": lambda: targets(lambda each: {"annotations": coco_objects(each)}),
    "flat dicts": lambda: [{"image": image, **target} for image, target in SAMPLES],
    "nested dicts": lambda: [{"image": image, "target": target} for image, target in SAMPLES],
    "objects with boxes": lambda: [
        {"image": pil(image), "objects": {"boxes": it["boxes"], "category": named(it["labels"])}}
        for image, it in SAMPLES
    ],
    "a third element": lambda: [(*each, "a.png") for each in SAMPLES],
    "a name first": lambda: [("a.png", *each) for each in SAMPLES],
    "supervision's targets": lambda: targets(supervision),
    "supervision's data set": lambda: having(
        [("a.png", array(image.flip(0)), supervision(target)) for image, target in turned(1)],
        classes=BACKWARDS,
    ),
    "generator": lambda: (each for each in SAMPLES),
    "generator with one buffer": into_one_buffer,
    "zip": lambda: zip(*zipped(SAMPLES), strict=True),
    "iterable data set": Stream,
    "loader": lambda: DataLoader(SAMPLES),
    "shuffled loader": lambda: DataLoader(images(pil), 2, shuffle=True, collate_fn=zipped),
    "loader that drops": lambda: DataLoader(SAMPLES, 2, drop_last=True, collate_fn=list),
    "loader that stacks": lambda: DataLoader(SAMPLES, 2, collate_fn=stacking),
    "loader of dicts": lambda: DataLoader(SAMPLES, 2, collate_fn=as_dict),
    "loader that relabels": lambda: DataLoader(
        labels(lambda numbers: numbers - 1), 2, collate_fn=counting_from_one
    ),
    "loader that scales": lambda: DataLoader(
        images(lambda image: to_levels(image).float()),
        collate_fn=lambda batch: [(image / 255, target) for image, target in batch],
    ),
    "loader without batches": lambda: DataLoader(SAMPLES, None, collate_fn=tuple),
    "loader of a subset": lambda: DataLoader(
        EXTRA, 2, sampler=torch_data.SubsetRandomSampler(range(1, 6))
    ),
    "loader of listed batches": lambda: DataLoader(EXTRA, batch_sampler=[[5, 1], [2, 4, 3]]),
    "loader of a stream": lambda: DataLoader(Stream(), 2, collate_fn=zipped),
    "loader with names": lambda: DataLoader(having(turned(0), classes=BACKWARDS)),
    "parts in two orders": lambda: ConcatDataset(
        [having(turned(1)[:2], class_names=BACKWARDS), having(SAMPLES[2:], class_names=CLASSES)]
    ),
    "counted from the end": lambda: Subset(SAME["parts in two orders"](), range(-5, 0)),
}


@pytest.mark.parametrize("form", SAME)
def test_a_form_gives_the_clean_figures(form):
    assert figures(SAME[form]()) == clean()


@pytest.mark.parametrize("form", ["classes from 0", "class_names from 0", "names by label"])
def test_a_detector_without_names_gets_the_datas_and_their_order_is_tried(form):
    data = SAME[form]()
    with pytest.raises(UserError, match=r"class_names=\[red,green\]"):
        figures(type(data)(2 * data), names=None)
    assert figures(having(labels(lambda numbers: numbers - 1), classes=CLASSES), None) == clean()


@pytest.mark.parametrize("change", [lambda grey: grey, lambda grey: grey[..., None]])
def test_a_grey_array_is_a_grey_picture(change):
    def grey(image):
        return array(image)[..., 0]

    seen = []
    mart.evaluate(seen.extend, images(lambda image: change(grey(image))), class_names=CLASSES)
    assert torch.equal(seen[-1], SAMPLES[-1][0][:1].expand(3, -1, -1))


def last(image=None, **changes):
    """The fault is in the last sample, and must still be found before any work."""
    own, target = SAMPLES[-1]
    return [*SAMPLES[:-1], (own if image is None else image(own), target | changes)]


class ConvertsInPlace(list):
    def __getitem__(self, index):
        image, target = super().__getitem__(index)
        target["boxes"][:, 2:] += target["boxes"][:, :2]
        return image, target


REFUSED = {
    "other boxes or labels each time": lambda: ConvertsInPlace(
        targets(lambda target: target | {"boxes": torch.tensor(xywh(target)).reshape(-1, 4)})
    ),
    r"data\[4\].* Divide by 255": lambda: last(lambda image: array(image).astype(np.float32)),
    r"data\[4\].* leave normalising": lambda: last(lambda image: (image - 0.45) / 0.22),
    "int64, which doesn't say what is white": lambda: last(lambda it: array(it).astype(np.int64)),
    "uint16": lambda: last(lambda image: array(image).astype(np.uint16)),
    "channels may be first or last": lambda: last(lambda image: array(image)[:3]),
    r"shape \(2, 3, 24, 32\)": lambda: last(lambda image: torch.stack([image, image])),
    "grey with alpha": lambda: last(lambda image: transforms.ToTensor()(rgba(image).convert("LA"))),
    "8 bits, which may be alpha": lambda: last(lambda image: np.array(rgba(image, 9))),
    r"keys \['image'\], not": lambda: [{"image": image} for image, _ in SAMPLES],
    "is the path a.png": lambda: last(lambda image: "a.png"),
    r"data\[4\] has a fourth.* alpha": lambda: last(lambda it: transforms.ToTensor()(rgba(it, 9))),
    "detector fails.* alpha": lambda: images(lambda image: transforms.ToTensor()(rgba(image, 9))),
    r"data\[4\].* label 0.* start at 1": lambda: last(labels=[0, 1]),
    "label -1.* padding": lambda: last(labels=[1, -1]),
    "label 3, and the classes are: 1 red, 2 green": lambda: last(labels=[1, 3]),
    "label 1.5": lambda: last(labels=[1, 1.5]),
    "boxes of blue": lambda: labels(lambda numbers: ["blue"] * len(numbers)),
    "from 0 or from 1": lambda: having(SAMPLES, classes=[*CLASSES, "blue"]),
    "id2label lists 3": lambda: having(SAMPLES, id2label=dict(enumerate([*CLASSES, "blue"]))),
    "class_names is {": lambda: having(SAMPLES, class_names=set(CLASSES)),
    "labels are named red": lambda: having(SAMPLES, class_names=["red", "red"]),
    "mix names and numbers": lambda: last(labels=CLASSES),
    "It is a batch": lambda: iter(DataLoader(SAMPLES, 2, collate_fn=zipped)),
    "not finite": lambda: last(boxes=torch.full((2, 4), torch.nan)),
    r"boxes \(2, 5\)": lambda: last(boxes=torch.ones(2, 5)),
    "3 values of iscrowd": lambda: last(iscrowd=[0, 1, 0]),
    "bbox, which is xywh in some": lambda: [
        {"image": image, "objects": {"bbox": xywh(target), "category": target["labels"]}}
        for image, target in SAMPLES
    ],
    "bboxes, which": lambda: targets(lambda it: {"bboxes": it["boxes"], "labels": it["labels"]}),
    "target is a Tensor": lambda: [(image, it["boxes"], it["labels"]) for image, it in SAMPLES],
    r"keys \['masks'\]": lambda: targets(lambda target: {"masks": torch.zeros(1, 24, 32)}),
    "It is a Tensor": lambda: [image for image, _ in SAMPLES],
    "is a path": lambda: "val.json",
    r"keys \['train', 'test'\]": lambda: {"train": SAMPLES, "test": SAMPLES},
    "empty once it has been read": lambda: iter([]),
    "WeightedRandomSampler draws": lambda: DataLoader(
        SAMPLES, sampler=torch_data.WeightedRandomSampler([1] * 5, 5)
    ),
    "cycle draws without end": lambda: DataLoader(SAMPLES, sampler=itertools.cycle(range(5))),
    "RandomSampler draws": lambda: DataLoader(
        SAMPLES, sampler=torch_data.RandomSampler(SAMPLES, num_samples=2)
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_unclear_form_is_refused_before_any_work(cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        mart.evaluate(Tiny(), REFUSED[cause](), class_names=CLASSES, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_endless_stream_is_refused(monkeypatch):
    limit = psutil.Process().memory_info().rss + 20_000_000
    monkeypatch.setattr("mart.runtime.memory._group_limits", lambda: [limit])
    with pytest.raises(UserError, match="islice"):
        figures(itertools.repeat((torch.ones(3, 512, 512), NOTHING)))


def test_a_stream_of_a_tensors_rows_keeps_only_those_rows():
    pictures = torch.zeros(5, 3, 24, 32)
    image, _ = Container(zip(pictures, itertools.repeat(NOTHING)))[0]
    assert image.untyped_storage().nbytes() == pictures[0].nbytes


def test_depth_reaches_a_detector_that_takes_it():
    class WithDepth(Tiny):
        def candidates(self, images):
            return super().candidates([image[:3] * (image[3] > 0) for image in images])

    data = images(lambda image: torch.cat([image, torch.full((1, 24, 32), 0.2)]))
    assert figures(data, model=WithDepth())["test_metrics/map"] == clean()["test_metrics/map"]


def test_a_random_transform_gives_one_picture_for_all_readings():
    class Noisy(list):
        def __getitem__(self, index):
            image, target = super().__getitem__(index)
            return image + 0.1 * torch.rand_like(image), target

    state = torch.get_rng_state()
    assert figures(Noisy(SAMPLES)) == figures(Noisy(SAMPLES)) != clean()
    assert torch.equal(torch.get_rng_state(), state)


def write_coco(folder, ids=(3, 7), names=CLASSES):
    """The second object of the first picture is a crowd, and areas are those of masks."""
    folder.mkdir(exist_ok=True)
    content = {"images": [], "annotations": []}
    for number, (image, target) in enumerate(SAMPLES, start=11):
        pil(image).save(folder / f"{number}.png")
        content["images"].append({"id": number, "file_name": f"{number}.png"})
        for each in coco_objects(target):
            at = len(content["annotations"])
            own = {"id": at + 1, "image_id": number, "category_id": ids[each["category_id"] - 1]}
            content["annotations"].append(each | own | {"area": 50, "iscrowd": int(at == 1)})
    content["categories"] = [{"id": n, "name": name} for n, name in zip(ids, names, strict=True)]
    (folder / "coco.json").write_text(json.dumps(content))
    return folder, folder / "coco.json"


class Renumbered(datasets.CocoDetection):
    """As tutorials write it: labels count from 0, and crowds are forgotten."""

    def __getitem__(self, index):
        image, objects = super().__getitem__(index)
        boxes = torch.tensor([each["bbox"] for each in objects]).reshape(-1, 4)
        numbers = [sorted(self.coco.cats).index(each["category_id"]) for each in objects]
        return image, {"boxes": box_convert(boxes, "xywh", "xyxy"), "labels": numbers}


def halves(dataset):
    return ConcatDataset([Subset(dataset, [0, 1]), Subset(dataset, torch.tensor([2, 3, 4]))])


Coco = datasets.CocoDetection
COCO_FORMS = {
    "as it comes": Coco,
    "ToTensor": lambda *files: Coco(*files, transform=transforms.ToTensor()),
    "wrapped": lambda *files: wrap(Coco(*files)),
    "wrapped, with transforms": lambda *files: wrap(Coco(*files, transforms=v2.ToImage())),
    "wrapped, without the id": lambda *files: wrap(Coco(*files), ["boxes", "labels"]),
    "wrapped, without labels": lambda *files: wrap(Coco(*files), ["boxes", "iscrowd"]),
    "wrapped, with its own keys": lambda *files: wrap(Coco(*files), ["bbox", "category_id"]),
    "subclass": Renumbered,
    "in halves": lambda *files: halves(Coco(*files)),
    "random_split": lambda *files: ConcatDataset(torch_data.random_split(Coco(*files), [2, 3])),
    "loader": lambda *files: DataLoader(wrap(Coco(*files)), 2, shuffle=True, collate_fn=zipped),
    "loader of single samples": lambda *files: DataLoader(Coco(*files), collate_fn=itemgetter(0)),
    "loader of ours": lambda *files: DataLoader(mart.data.CocoDetection(*files), collate_fn=zipped),
}


@cache
def of_the_file(ids, names):
    with tempfile.TemporaryDirectory() as folder:
        return figures(mart.data.CocoDetection(*write_coco(Path(folder), ids)), names)


@pytest.mark.parametrize(
    ("form", "ids", "names"),
    [(form, (7, 3), tuple(CLASSES)) for form in COCO_FORMS]
    + [(form, (0, 1), None) for form in ("as it comes", "wrapped", "subclass", "loader of ours")],
)
def test_torchvisions_coco_gives_the_figures_of_its_file(form, ids, names, tmp_path):
    files, expected = write_coco(tmp_path, ids), of_the_file(ids, names)
    assert expected["test_metrics/map_per_class/green"] > 0
    assert figures(COCO_FORMS[form](*files), names) == expected


@pytest.mark.parametrize("kind", [Coco, mart.data.CocoDetection])
def test_a_function_may_give_the_category_ids(kind, tmp_path):
    def by_id(pictures):
        return [each | {"labels": 4 * each["labels"] - 1} for each in Tiny()(pictures).detections]

    data = kind(*write_coco(tmp_path))
    assert mart.evaluate(by_id, data).metrics == mart.evaluate(Tiny(), data).metrics


@pytest.mark.slow
def test_a_head_without_names_is_named_by_the_ids(detector, dev, dataset):
    theirs = Coco(dev / "rgb", dev / "kwcoco_annotations.json")
    assert mart.evaluate(detector, theirs).metrics == mart.evaluate(detector, dataset).metrics


def test_predictions_have_the_files_ids(tmp_path):
    mart.evaluate(Tiny(), Coco(*write_coco(tmp_path / "data")), output_dir=tmp_path / "run")
    predictions = json.loads((tmp_path / "run" / "test_prediction.json").read_text())
    assert {each["category_id"] for each in predictions} == {3, 7}
    assert {each["image_id"] for each in predictions} == set(range(11, 16))


def test_a_part_of_pictures_without_labels_is_refused(tmp_path):
    pictures = mart.data.CocoDetection(write_coco(tmp_path)[0], unlabelled=True)
    with pytest.raises(UserError, match="unlabelled=True itself"):
        figures(Subset(pictures, [0, 1]))


def test_two_files_may_number_their_pictures_and_classes_alike(tmp_path):
    parts = [Coco(*write_coco(tmp_path / "a")), Coco(*write_coco(tmp_path / "b", (7, 3)))]
    key = "test_metrics/map"
    assert figures(ConcatDataset(parts))[key] == pytest.approx(figures(parts[0])[key])


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (transforms.Resize((48, 64)), "is 64x48, and 11.png is 32x24"),
        (transforms.CenterCrop(16), "is 16x16"),
        (transforms.RandomHorizontalFlip(1), "is flipped"),
    ],
)
def test_a_transform_that_leaves_the_boxes_behind_is_refused(transform, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        figures(Coco(*write_coco(tmp_path), transform=transform))


def test_a_flip_is_noticed_in_any_part_of_a_data_set(tmp_path):
    flipped = Coco(*write_coco(tmp_path), transform=transforms.RandomHorizontalFlip(1))
    flipped.ids *= 10
    with pytest.raises(UserError, match="is flipped"):
        figures(Subset(flipped, range(45, 50)))


def test_a_subclass_may_read_its_pictures_in_its_own_way(tmp_path):
    class OwnReader(Coco):
        def _load_image(self, number):
            path = tmp_path / f"{number}.png"
            return np.load(path) if number == 11 else ImageOps.exif_transpose(Image.open(path))

    files, exif = write_coco(tmp_path), Image.Exif()
    expected = figures(Coco(*files))
    with (tmp_path / "11.png").open("wb") as file:
        np.save(file, array(SAMPLES[0][0]))
    exif[ExifTags.Base.Orientation] = 6
    pil(SAMPLES[1][0]).rotate(90, expand=True).save(tmp_path / "12.png", exif=exif)
    assert figures(OwnReader(*files)) == expected


@pytest.mark.parametrize("transform", [v2.RandomHorizontalFlip(1), v2.Pad([0, 0, 8, 8])])
def test_a_transform_that_takes_the_boxes_along_keeps_the_crowds(transform, tmp_path):
    files = write_coco(tmp_path)
    by_hand = []
    for image, target in mart.data.CocoDetection(*files):
        boxes = tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=(24, 32))
        moved, boxes = transform(image, boxes)
        by_hand.append((moved, target | {"boxes": boxes}))
    assert figures(wrap(Coco(*files, transforms=transform))) == figures(by_hand)


def test_a_transform_that_loses_track_of_a_crowd_is_refused(tmp_path):
    def first_box(image, target):
        return image, {key: target[key][:1] for key in ("boxes", "labels") if key in target}

    with pytest.raises(UserError, match=r"data\[0\].* iscrowd"):
        figures(wrap(Coco(*write_coco(tmp_path), transforms=first_box)))


def write_voc(folder, names, numbers=(0, 1, 3, 4)):
    """The first object of the second picture is difficult."""
    top = folder / "VOCdevkit" / "VOC2012"
    for part in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (top / part).mkdir(parents=True)
    (top / "ImageSets/Main/train.txt").write_text("".join(f"{n}\n" for n in numbers))
    for number, (image, target) in enumerate(SAMPLES):
        pil(image).save(top / "JPEGImages" / f"{number}.jpg", format="PNG")
        objects = "".join(
            f"<object><name>{names[at]}</name><difficult>{int((number, at) == (1, 0))}</difficult>"
            "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
            "</object>".format(*box)
            for at, box in enumerate(target["boxes"].long().tolist())
        )
        text = f"<annotation><filename>{number}.jpg</filename>{objects}</annotation>"
        (top / "Annotations" / f"{number}.xml").write_text(text)
    return folder


@pytest.mark.parametrize(
    ("names", "detectors", "change"),
    [
        (CLASSES, CLASSES, lambda dataset: dataset),
        (["tvmonitor", "motorbike"], ["tv", "motorcycle"], DataLoader),
        (["tvmonitor", "motorbike"], ["tv", "motorcycle"], wrap),
        (["car", "person"], None, wrap),
        (["car", "person"], None, lambda dataset: wrap(dataset, "all")),
        (["car", "person"], None, lambda dataset: wrap(dataset, ["annotation"])),
    ],
)
def test_torchvisions_voc_keeps_its_names_and_difficult_objects(names, detectors, change, tmp_path):
    by_hand = [*SAMPLES]
    by_hand[1] = SAMPLES[1][0], SAMPLES[1][1] | {"difficult": [True, False]}
    expected = figures(by_hand[:2] + by_hand[3:], names)
    assert figures(change(datasets.VOCDetection(write_voc(tmp_path, names))), detectors) == expected


def test_a_voc_picture_without_objects_is_read_unless_the_wrapper_fails(tmp_path):
    voc = datasets.VOCDetection(write_voc(tmp_path, ["car", "person"], range(5)))
    assert mart.evaluate(Tiny(), voc).metrics["test_metrics/map"] > 0
    with pytest.raises(UserError, match=r"data\[2\].* without that wrapper"):
        figures(wrap(voc))


@pytest.mark.parametrize("change", [lambda dataset: dataset, wrap])
def test_torchvisions_kitti_excuses_detections_where_it_does_not_care(change, tmp_path):
    top, names = tmp_path / "Kitti" / "raw" / "training", ["Car", "Cyclist"]
    for part in ("image_2", "label_2"):
        (top / part).mkdir(parents=True)
    for number in range(5):
        image, target = picture(number + 1)
        pil(image).save(top / "image_2" / f"{number}.png")
        kinds = ["DontCare"] * 2 if number == 2 else names
        rows = zip(kinds, target["boxes"].tolist(), strict=True)
        lines = [" ".join(map(str, [kind, 0, 0, 0, *box, *[0] * 7])) for kind, box in rows]
        (top / "label_2" / f"{number}.txt").write_text("\n".join(lines))
    by_hand = []
    kitti = datasets.Kitti(tmp_path)
    for image, objects in kitti:
        boxes = [each["bbox"] for each in objects]
        if objects[0]["type"] == "DontCare":
            by_hand.append(
                (image, {"boxes": 2 * boxes, "labels": [1, 1, 2, 2], "iscrowd": [1] * 4})
            )
        else:
            by_hand.append((image, {"boxes": boxes, "labels": [1, 2]}))
    assert figures(change(kitti), names) == figures(by_hand, names)
