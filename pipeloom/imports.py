"""Decides whose `model`, `data` or `conf` an import means: a program may have its own."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

PACKAGES = ("training", "checkpoint", "parallel", "model", "data", "conf", "support")

# In a wheel they live in _app, out of site-packages' top level.
_APP = Path(__file__).resolve().parent / "_app"
_HOME = _APP if _APP.is_dir() else _APP.parent.parent


class CallersFirst:
    """A finder that prefers the program's names, until it imports one of our inner modules.

    The inner modules run in this process, and need our packages under those names. The Python API
    avoids that by using a child process.
    """

    @classmethod
    def install(cls) -> None:
        if cls not in sys.meta_path:
            sys.meta_path.insert(0, cls)

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if name in PACKAGES:
            elsewhere = [entry for entry in sys.path if Path(entry).resolve() != _HOME]
            theirs = PathFinder.find_spec(name, elsewhere)
            return theirs if _has_code(theirs) else PathFinder.find_spec(name, [str(_HOME)])
        if not name.startswith("pipeloom."):
            return None
        _check_names_are_free(name)
        sys.meta_path.remove(cls)
        sys.path.insert(0, str(_HOME))
        return PathFinder.find_spec(name, path)


def _has_code(spec: ModuleSpec | None) -> bool:
    """Whether a spec has code. Python takes any folder called `data` for a namespace package."""
    if spec is None or spec.origin:
        return spec is not None
    folders = map(Path, spec.submodule_search_locations or ())
    return any(any(folder.glob("*.py")) for folder in folders)


def _check_names_are_free(wanted: str) -> None:
    for name in PACKAGES:
        file = getattr(sys.modules.get(name), "__file__", None)
        if name in sys.modules and not (file and Path(file).resolve().is_relative_to(_HOME / name)):
            raise ImportError(
                f"{wanted} needs Pipeloom's package `{name}`, but this program has imported its "
                "own. Use pipeloom.train or pipeloom.plan, and keep plug-ins in files that the "
                "program names in `plugins` and does not import."
            )
