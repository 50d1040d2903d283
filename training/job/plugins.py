"""Loads the files and modules that `plugins` names. Nothing else runs code that is not ours."""

import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from checkpoint.damage import checksum
from model.blocks.sublayer import Sublayer
from model.families import Catalog
from model.families.family import Family
from model.objectives.distill import Distill
from model.objectives.dpo import Dpo
from model.objectives.next_token import NextTokenLoss
from model.objectives.objective import Objective, TokenObjective
from model.objectives.pairs import PairObjective
from model.objectives.reward import Reward
from parallel.optimizers.adamw import AdamW
from parallel.optimizers.muon import Muon
from parallel.optimizers.optimizer import Optimizer
from parallel.schedule.schedules import BUILT_IN, Schedule
from support.errors import UserError
from support.text import shown

Callback = Callable[[dict[str, float]], object]
_OBJECTIVES = {"lm": NextTokenLoss, "dpo": Dpo, "reward": Reward, "distill": Distill}
_OPTIMIZERS = {"adamw": AdamW(), "muon": Muon()}


class StopRun(Exception):
    """A callback raises it, with its reason, to have the run save this step and end."""


@dataclass(frozen=True)
class Plugin:
    """What a plug-in adds. Its file keeps one in a variable at the top level."""

    parts: Mapping[str, type[Sublayer]] = field(default_factory=dict)  # by their names in a config
    families: Sequence[Family] = ()
    schedules: Sequence[Schedule] = ()
    callbacks: Sequence[Callback] = ()  # rank 0 calls each with a step's metrics
    objectives: Mapping[str, type[Objective]] = field(default_factory=dict)
    optimizers: Mapping[str, Optimizer] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(issubclass(part, Sublayer) for part in dict(self.parts).values()):
            raise TypeError("parts must be a dict of names and subclasses of Sublayer")
        if not all(isinstance(each, Optimizer) for each in dict(self.optimizers).values()):
            raise TypeError("optimizers must map names to instances of Optimizer")
        kinds = TokenObjective, PairObjective
        if not all(issubclass(each, kinds) for each in dict(self.objectives).values()):
            raise TypeError("objectives must map names to TokenObjective or PairObjective classes")
        for name, kind in ("families", Family), ("schedules", Schedule):
            if not all(isinstance(each, kind) for each in getattr(self, name)):
                raise TypeError(f"{name} must be a list of instances of {kind.__name__}")
        if not all(map(callable, self.callbacks)):
            raise TypeError("callbacks must be a list of functions")


@dataclass(frozen=True)
class Plugins:
    """All that is built in, with what a job's plug-ins add."""

    sources: tuple[str, ...] = ()
    catalog: Catalog = field(default_factory=Catalog)
    schedules: tuple[Schedule, ...] = BUILT_IN
    callbacks: tuple[Callback, ...] = ()
    checksums: tuple[str, ...] = ()  # of the files, which all nodes must have alike
    objectives: Mapping[str, type[Objective]] = field(default_factory=_OBJECTIVES.copy)
    optimizers: Mapping[str, Optimizer] = field(default_factory=_OPTIMIZERS.copy)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the sources, so that a spawned rank loads the plug-ins itself."""
        return load_plugins, (self.sources,)


def load_plugins(sources: Sequence[str]) -> Plugins:
    modules = {source: _load(source) for source in sources}
    catalog, schedules = Catalog(), {schedule.name: schedule for schedule in BUILT_IN}
    seen: list[Plugin] = []
    objectives, optimizers = dict(_OBJECTIVES), dict(_OPTIMIZERS)
    for source, module in modules.items():
        own = [value for value in vars(module).values() if isinstance(value, Plugin)]
        if not own:
            raise UserError(
                f"the plug-in {shown(source)} adds nothing\nEnd it with a line such as "
                "`plugin = Plugin(callbacks=[log])`, with Plugin from pipeloom.extend."
            )
        for plugin in (each for each in own if each not in seen):
            seen.append(plugin)
            _add(catalog.parts, dict(plugin.parts), "part", source)
            _add(catalog.families, {each.name: each for each in plugin.families}, "family", source)
            _add(schedules, {each.name: each for each in plugin.schedules}, "schedule", source)
            _add(objectives, dict(plugin.objectives), "objective", source)
            _add(optimizers, dict(plugin.optimizers), "optimizer", source)
    files = (Path(module.__file__) for module in modules.values() if module.__file__)
    return Plugins(
        tuple(modules),
        catalog,
        tuple(schedules.values()),
        tuple(callback for plugin in seen for callback in plugin.callbacks),
        tuple(checksum(file.read_bytes()) for file in files if file.is_file()),
        objectives,
        optimizers,
    )


def _add(known: dict[str, Any], added: dict[str, Any], kind: str, source: str) -> None:
    if taken := [name for name in added if name in known or name == "auto"]:
        raise UserError(
            f"the plug-in {shown(source)} adds the {kind} {taken[0]}, but that name is taken\n"
            "Give it another name."
        )
    known.update(added)


def _load(source: str) -> ModuleType:
    is_module = not source.endswith(".py") and all(map(str.isidentifier, source.split(".")))
    path = Path(source).expanduser().absolute()
    if not is_module and not (path.suffix == ".py" and path.is_file()):
        raise UserError(
            f"the plug-in {shown(source)} is not a Python file\n"
            "In plugins, give the path of a .py file or the name of a module."
        )
    # Append the folder, so that the plug-in finds its neighbours and none shadows our modules.
    if (folder := str(Path.cwd() if is_module else path.parent)) not in sys.path:
        sys.path.append(folder)
    try:
        return importlib.import_module(source) if is_module else _run_file(path)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"cannot load the plug-in {shown(source)}: {describe_error(error)}\n"
            "Mend it, or remove it from plugins."
        ) from error


def _run_file(path: Path) -> ModuleType:
    """Run the file once, under a unique module name, because it may be called model.py."""
    name = f"plugin_{re.sub(r'[^a-zA-Z0-9]', '_', path.stem)}_{checksum(bytes(path.resolve()))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def describe_error(error: BaseException) -> str:
    """Describe an error on one line, with its last place outside the code that runs plug-ins."""
    ours = (str(Path(__file__).parents[1]), str(Path(importlib.__file__).parent), "<")
    frames = traceback.extract_tb(error.__traceback__)
    places = [
        f" ({f.filename}, line {f.lineno})" for f in frames if not f.filename.startswith(ours)
    ]
    return shown(f"{type(error).__name__}: {error}{''.join(places[-1:])}")
