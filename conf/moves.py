"""Keeps a release's imports working after its modules have moved or its names have changed."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A released module, and where it is now. One that became a package has its names in NAMES.
MODULES = {
    "checkpoint.huggingface.rope": "model.families.rope",
    "checkpoint.huggingface.settings": "model.families.settings",
    "checkpoint.huggingface.source": "checkpoint.huggingface.repository",
    "data.decoding": "data.reading.decoding",
    "data.documents": "data.reading.documents",
    "data.encoding": "data.tokenizing.batches",
    "data.files": "data.reading.files",
    "data.tokenizer": "data.tokenizing.tokenizer",
    "data.tokenizer_files": "data.tokenizing.tokenizer_files",
    "model.attention": "model.blocks.attention",
    "model.banded_attention": "model.ops.banded_attention",
    "model.decoder": "model.blocks.decoder",
    "model.embedding": "model.ops.embedding",
    "model.head": "model.ops.head",
    "model.kernels": "model.ops.kernels",
    "model.layout.source": "model.layout.text",
    "model.linear": "model.ops.linear",
    "model.mtp": "model.blocks.mtp",
    "model.norm": "model.ops.norm",
    "model.products": "model.ops.products",
    "model.rope": "model.ops.rope",
    "model.tensor_group": "model.ops.tensor_group",
    "model.weight_gradients": "model.ops.weight_gradients",
    "parallel.buckets": "parallel.weights.buckets",
    "parallel.fsdp": "parallel.weights.fsdp",
    "parallel.fsdp_units": "parallel.weights.fsdp_units",
    "parallel.planner.activations": "model.blocks.costs",
    "parallel.planner.weights": "parallel.planner.state",
    "parallel.shard": "parallel.weights.shard",
    "pipeloom.display": "pipeloom.printing.display",
    "pipeloom.overrides": "pipeloom.settings.overrides",
    "pipeloom.own_configs": "pipeloom.settings.own_configs",
    "pipeloom.plan_report": "pipeloom.printing.plan_report",
    "pipeloom.quoting": "pipeloom.settings.quoting",
    "pipeloom.ranks": "pipeloom.commands.ranks",
    "pipeloom.timeline": "pipeloom.printing.timeline",
    "pipeloom.usage": "pipeloom.settings.usage",
    "training.degrees": "training.job.degrees",
    "training.failure": "training.launch.failure",
    "training.hardware": "training.job.machine",
    "training.origin": "training.job.origin",
    "training.placement": "training.job.placement",
    "training.rank": "training.launch.rank",
    "training.rendezvous": "training.launch.rendezvous",
    "training.resolve": "training.job.resolve",
    "training.shrink": "training.verify.shrink",
    "training.signals": "training.launch.signals",
    "training.trace": "training.tracking.trace",
    "training.watchdog": "training.launch.watchdog",
}
# A released name that has changed, or has moved without the rest of its module.
NAMES = {
    "checkpoint.huggingface.source.Source": "checkpoint.huggingface.repository.Repository",
    "checkpoint.manifest.Shard": "checkpoint.manifest.RankFile",
    "checkpoint.manifest.Slice": "checkpoint.version_1.ListedSlice",
    "data.corpus.Part": "data.parts.Portion",
    "data.sources.parse_entries": "data.entries.parse_entries",
    "data.stream.validation_batches": "data.validation.validation_batches",
    "model.layout.lists.Stage": "model.layout.lists.ListedStage",
    "model.layout.source.Source": "model.layout.text.LayoutText",
    "model.parameters.head_chunk_tokens": "model.tiles.head_chunk_tokens",
    "parallel.schedule.build.FIXED_ORDERS": "parallel.schedule.schedules.FIXED_ORDERS",
    "parallel.schedule.build.SCHEDULES": "parallel.schedule.schedules.SCHEDULES",
    "parallel.planner.weights.Weights": "parallel.planner.state.StateSizes",
    "parallel.schedule.placer.Placement": "parallel.schedule.placer.Ordering",
    "parallel.schedule.zero_bubble.placements": "parallel.schedule.zero_bubble.orderings",
    "parallel.schedule.zero_bubble.room_of_1f1b": "parallel.schedule.zero_bubble.budget_of_1f1b",
    "training.launch.Outcome": "training.launch.processes.Outcome",
    "training.launch.launch": "training.launch.processes.launch",
    "training.loop.Display": "training.recording.Reporter",
    "training.origin.adopt_architecture": "training.job.adoption.adopt_architecture",
    "training.origin.check_architecture": "training.job.adoption.check_architecture",
    "training.origin.build_architecture": "training.job.architecture.build_architecture",
    "training.run_folder.write_config": "training.saved_config.write_config",
    "training.verify.Comparison": "training.verify.comparison.Comparison",
    "training.verify.Difference": "training.verify.comparison.Difference",
    "training.verify.TOLERANCE": "training.verify.comparison.TOLERANCE",
    "training.verify.compare": "training.verify.comparison.compare",
    "training.verify.relative": "training.verify.comparison.relative",
}


def released_names(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that has names in NAMES."""

    def find(name: str) -> Any:
        if f"{module}.{name}" not in NAMES:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, new_name = NAMES[f"{module}.{name}"].rpartition(".")
        return getattr(import_module(home), new_name)

    return find


class MovedModules:
    """The finder and loader of the old paths."""

    @classmethod
    def install(cls) -> None:
        if cls not in sys.meta_path:
            sys.meta_path.append(cls)

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        loader: Any = cls
        return ModuleSpec(name, loader) if name in MODULES else None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """An ordinary module will do."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        names = vars(import_module(MODULES[module.__name__]))
        public = {name: value for name, value in names.items() if not name.startswith("__")}
        vars(module).update(public, __getattr__=released_names(module.__name__))
