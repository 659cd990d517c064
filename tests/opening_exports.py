"""Open exported detectors with their own libraries, in a process that never imports mart.

It runs as a script, on a file of cases. Each has the code that `python -m mart.export` prints.
"""

import sys
import traceback

import torch


def with_ultralytics(scope, picture):
    (result,) = scope["results"]
    boxes = result.boxes
    names = list(result.names.values())
    return {"boxes": boxes.xyxy, "scores": boxes.conf, "labels": boxes.cls.long() + 1}, names


def with_transformers(scope, picture):
    model, processor = scope["model"], scope["processor"]
    assert model.dtype == torch.float32
    outputs = model(**processor(picture, return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, 0, [picture.shape[1:]])
    return found | {"labels": found["labels"] + 1}, list(model.config.id2label.values())


def with_torchvision(scope, picture):
    (found,) = scope["model"]([picture / 255])
    names = scope["names"]
    kept = torch.isin(found["labels"], torch.tensor(list(names)))
    found["labels"] += 1 - min(names)
    return {key: found[key][kept] for key in ("boxes", "scores", "labels")}, list(names.values())


def opened(code, picture):
    scope = {"picture": picture.permute(1, 2, 0).flip(2).numpy()}
    exec(code.replace("'picture.jpg'", "picture, conf=0.001, verbose=False"), scope)
    if "results" in scope:
        return with_ultralytics(scope, picture)
    if "processor" in scope:
        return with_transformers(scope, picture)
    return with_torchvision(scope, picture)


if __name__ == "__main__":
    sys.modules["mart"] = None  # so that importing it fails
    answers = {}
    for name, case in torch.load(sys.argv[1]).items():
        try:
            with torch.no_grad():
                answers[name] = opened(*case)
        except Exception:
            answers[name] = traceback.format_exc()
    torch.save(answers, sys.argv[2])
