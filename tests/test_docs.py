"""The commands and Python examples of the README and the docs."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from mart.__main__ import main
from mart.data.__main__ import build_parser as data_parser
from mart.export import build_parser as export_parser
from mart.report.__main__ import build_parser as report_parser
from scripts.write_reference import reference
from tests.helpers import CHECKOUT, run

PAGES = [*CHECKOUT.glob("*.md"), *sorted(CHECKOUT.glob("docs/*.md"))]
TEXT = "\n".join(page.read_text() for page in PAGES)
BLOCKS = re.findall(r"^```(python|yaml)\n(.*?)^```", TEXT, re.M | re.S)
FILES = {named[1]: code for _, code in BLOCKS if (named := re.match(r"# (\S+\.\w+)\n", code))}
EXAMPLES = [code for kind, code in BLOCKS if kind == "python" and code not in FILES.values()]
# test_own_detector.py runs these, with the models that they need.
EXAMPLES = [code for code in EXAMPLES if code not in (CHECKOUT / "docs/detectors.md").read_text()]
COMMANDS = re.findall(r"-m (mart[.\w]* [^`\n]+)", TEXT.replace("\\\n", " "))
PARSERS = {"mart.data": data_parser, "mart.export": export_parser, "mart.report": report_parser}


@pytest.fixture
def files_of_the_docs(empty_working_folder, monkeypatch):
    for name, code in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(code)
    monkeypatch.syspath_prepend(Path.cwd())


@pytest.fixture
def data_of_the_docs(files_of_the_docs, scenes, trained):
    Path("data").mkdir()
    Path("data/synthetic").symlink_to(scenes)
    dev = scenes / "carla_over_obj_det" / "dev"
    Path("images").mkdir()
    Path("images/val").symlink_to(dev / "rgb")
    Path("val.json").symlink_to(dev / "kwcoco_annotations.json")
    train = dev.with_name("train")
    Path("images/train").symlink_to(train / "rgb")
    Path("train.json").symlink_to(train / "kwcoco_annotations.json")
    Path("RUN").symlink_to(trained)


def arguments_of(command, trained):
    command = command.replace("$DATA ", "")
    command = re.sub(r"\$(\w+)", r"\1", command)  # a shell's variables
    return shlex.split(re.sub(r"\bRUN\b", str(trained), command), comments=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_command_composes(command, files_of_the_docs, request, capsys, monkeypatch):
    trained = request.getfixturevalue("trained") if "RUN" in command else None
    module, *arguments = arguments_of(command, trained)
    if module != "mart":
        assert vars(PARSERS[module]().parse_args(arguments))
        return
    if "-m" in arguments:
        jobs = []
        monkeypatch.setattr("mart.cli.application.launch", jobs.append)
        assert main(arguments) == 0
        assert len(jobs) > 1
        return
    assert main([*arguments, "--cfg", "job"]) == 0
    assert "task_name:" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES, ids=lambda code: code.splitlines()[-1][:40])
def test_the_python_example_runs(code, data_of_the_docs):
    lean = "import sys; assert not {'pytorch_lightning', 'hydra'} & sys.modules.keys()"
    short = "import mart.attacks.methods.standard_patch.attack as a; a._DEFAULT_GRADIENTS = 8"
    subprocess.run([sys.executable, "-c", f"{short}\n{code}\n{lean}"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("command", [each for each in COMMANDS if "my_configs" in each])
def test_the_extension_runs(command, data_of_the_docs, trained, tmp_path):
    short = "trainer.max_steps=3", "bootstrap.resamples=0"
    (attack,) = run(tmp_path, *arguments_of(command, trained)[1:], *short)["attacks"].values()
    assert attack["checks"]["max_linf_levels"] == 8
    assert not attack["checks"]["dead_gradient_images"]


@pytest.mark.slow
def test_the_notebook_runs(data_of_the_docs, trained, monkeypatch, capsys):
    Path("logs/demo/runs").mkdir(parents=True)
    Path("logs/demo/runs/latest").symlink_to(trained)
    Path("docs").mkdir()
    monkeypatch.chdir("docs")
    names = {}
    for cell in json.loads((CHECKOUT / "docs/example.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    figures = names["results"].metrics
    assert figures["test_metrics/standard/map"] < figures["test_metrics/noise/map"]
    assert "localization" in capsys.readouterr().out


def test_the_reference_is_that_of_the_docstrings():
    written = (CHECKOUT / "docs/reference.md").read_text()
    assert written == reference(), "Run: python -m scripts.write_reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / file if file else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
