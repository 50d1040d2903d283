"""A release's imports keep working, and a class's name means one thing."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from pkgutil import resolve_name

import pytest

from conf.moves import NAMES
from pipeloom.imports import PACKAGES
from tests.processes import ROOT

RELEASED = [
    line.split()
    for line in Path(__file__).with_name("released_names.txt").read_text().splitlines()[1:]
]
SOURCE = [path for name in ("pipeloom", *PACKAGES) for path in (ROOT / name).rglob("*.py")]


@pytest.mark.parametrize(("module", "names"), [(each[0], each[1:]) for each in RELEASED])
def test_a_released_import_works(module, names):
    exec(f"import {module}", {})
    for name in names:
        exec(f"from {module} import {name}", {})


@pytest.mark.parametrize(
    "module", ["pipeloom.overrides", "data.files", "model.layout.source", "training.placement"]
)
def test_a_moved_module_can_be_a_programs_first_import(module):
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True)


@pytest.mark.parametrize(("old", "new"), NAMES.items())
def test_a_changed_name_gives_what_it_has_become(old, new):
    assert resolve_name(old) is resolve_name(new)


def test_an_old_path_gives_the_very_same_class():
    from model.linear import Linear as Old
    from model.ops.linear import Linear

    assert Old is Linear


def test_no_two_public_classes_share_a_name():
    classes = Counter(
        node.name
        for path in SOURCE
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in classes.items() if count > 1] == []


def test_only_blocks_and_families_know_what_is_inside_a_layer():
    inside = re.compile(r"\b(self_attn|\w+_layernorm|(q|k|v|o|qkv|gate|up|down)_proj|[qk]_norm)\b")
    knowing = {path.parent for path in SOURCE if inside.search(path.read_text())}
    assert ROOT / "model/blocks" in knowing
    assert knowing <= {ROOT / "model/blocks", ROOT / "model/families", ROOT / "model/ops"}
