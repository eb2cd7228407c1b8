"""What was released keeps working. released.json grows with each release and never shrinks."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest

import trtregions
from trtregions.cli import main

ROOT = Path(__file__).resolve().parents[1]
RELEASED = json.loads((ROOT / "tests/released.json").read_text())


def spelled(parameter):
    star = "*" if parameter.kind == parameter.KEYWORD_ONLY else ""
    default = "{}" if "factory" in repr(parameter.default) else repr(parameter.default)
    return star + parameter.name + ("" if parameter.default is parameter.empty else f"={default}")


@pytest.mark.parametrize(("name", "released"), RELEASED["functions"].items())
def test_arguments_keep_their_names_places_and_defaults(name, released):
    now = list(map(spelled, inspect.signature(getattr(trtregions, name)).parameters.values()))
    positional = [word for word in released.split() if not word.startswith("*")]
    assert now[: len(positional)] == positional
    assert set(released.split()) <= set(now)
    assert all("=" in word for word in set(now) - set(released.split()))


@pytest.mark.parametrize(("name", "released"), RELEASED["commands"].items())
def test_flags_and_their_choices_stay(name, released):
    now = {f: p for p in main.get_command(None, name).params for f in (*p.opts, *p.secondary_opts)}
    for flag, _, choices in (word.partition("=") for word in released.split()):
        assert flag in now
        assert not choices or set(choices.split("|")) <= set(now[flag].type.choices)


@pytest.mark.parametrize(("name", "released"), RELEASED["json"].items())
def test_json_keys_stay_in_exported_types(name, released):
    kind = getattr(trtregions, name)
    is_record = dataclasses.is_dataclass(kind)
    keys = [f.name for f in dataclasses.fields(kind) if f.compare] if is_record else kind._fields
    assert set(released.split()) <= set(keys)


def test_classes_stay_exported():
    assert set(RELEASED["classes"].split()) <= set(trtregions.__all__)


def test_only_the_packages_that_rewrite_a_graph_touch_the_onnx_proto():
    touching = {
        path.relative_to(ROOT / "trtregions").parts[0]
        for path in (ROOT / "trtregions").rglob("*.py")
        if re.search(r"\.proto\b", path.read_text())
    }
    assert touching == {"graph", "prepare", "plan", "regions"}  # the last for `export`
