"""YAML and label files that would take boundless time."""

import pytest

from mart.data.formats.reading import read_annotations
from mart.errors import UserError
from mart.storage.yaml_files import load_yaml
from tests.datasets import bright_picture, write


def nested_aliases(merged=False):
    lines = ["a0: &a0 {x: y}"]
    for level in range(1, 10):
        aliases = "[" + ", ".join([f"*a{level - 1}"] * 9) + "]"
        lines.append(f"a{level}: &a{level} " + (f"{{<<: {aliases}}}" if merged else aliases))
    return "\n".join(lines)


def test_ordinary_yaml_with_aliases_is_read():
    text = "base: &base {size: 3, grey: no}\nother: {<<: *base, size: 4}"
    assert load_yaml(text, "a.yaml")["other"] == {"size": 4, "grey": False}
    assert load_yaml(text, "a.yaml", as_text=True)["base"] == {"size": "3", "grey": "no"}
    assert load_yaml("", "a.yaml") is None


BAD_YAML = {
    "aliases": nested_aliases(),
    "merges": nested_aliases(merged=True),
    "long aliases": f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 1000}]",
    "deep": "[" * 100_000,
    "deep aliases": "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)),
    "loop": "a: &a [*a]",
    "cut": "a: [1, 2",
    "wrong tag": "a: !!bool maybe",
    "wrong date": "a: 2024-13-45",
    "code": "a: !!python/name:os.getcwd",
    "zeros": "a: \0\0",
}


@pytest.mark.parametrize("kind", BAD_YAML)
def test_damaged_or_boundless_yaml_is_refused_by_name(kind):
    with pytest.raises(UserError, match=r"^a\.yaml: .*YAML"):
        load_yaml(BAD_YAML[kind], "a.yaml")


def test_a_data_yaml_with_nested_aliases_is_refused(tmp_path):
    path = write(tmp_path / "data.yaml", nested_aliases() + "\nnc: *a9\nnames: [car]\nval: images")
    with pytest.raises(UserError, match=r"data\.yaml: With its aliases"):
        read_annotations(path)


def test_a_label_field_of_100000_digits_is_refused(tmp_path):
    bright_picture().save(tmp_path / "a.png")
    write(tmp_path / "a.txt", f"0 {'1' * 100_000}x 0.5 0.1 0.1")
    with pytest.raises(UserError, match=r"a\.txt line 1 \(a number has over"):
        read_annotations(tmp_path)
