"""Which modules FSDP gathers as a unit, from `parallel.fsdp`. Decided for the whole model."""

from collections import Counter
from fnmatch import fnmatchcase

from conf.schema import FsdpConfig
from model.assembled import Model, stage_parameters
from model.layout import Layout
from model.parameters import parameters_in
from support.errors import UserError


def choose_units(architecture: Model, config: FsdpConfig) -> frozenset[str]:
    """Parameters that no unit covers are gathered together, for as long as their stage runs."""
    sizes = _module_sizes(architecture)
    if not config.modules and config.min_params is None:
        return frozenset(name for name in sizes if _is_block(name))

    marked: set[str] = set()
    for pattern in config.modules:
        if not (matches := {name for name in sizes if fnmatchcase(name, pattern)}):
            examples = ", ".join(list(sizes)[:5])
            raise UserError(
                f"parallel.fsdp.modules has {pattern!r}, which matches no module that can be a unit"
                f"\nUse a name or wildcard over blocks and their projections: {examples}, ..."
            )
        marked |= matches
    units = {name for name in marked if marked.isdisjoint(_parents(name))}

    # From the leaves up: a module is a unit if enough of its parameters are in no smaller unit.
    for name in sorted(sizes, key=lambda name: -name.count(".")):
        large = config.min_params is not None and sizes[name] >= config.min_params
        if name in units or (large and marked.isdisjoint(_parents(name))):
            units.add(name)
            sizes.subtract(dict.fromkeys(_parents(name), sizes[name]))
    if not units:
        raise UserError(
            f"parallel.fsdp.min_params={config.min_params} is more than any block has\n"
            f"Set it to {max(sizes.values())} or less."
        )
    return frozenset(units)


def _module_sizes(architecture: Model) -> Counter[str]:
    """Parameters under each module that can be a unit."""
    sizes: Counter[str] = Counter()
    for spec in stage_parameters(architecture, Layout((architecture.blocks,)), 0):
        for module in _parents(spec.path)[: None if spec.called else -1]:
            sizes[module] += parameters_in(spec.numel(), spec.role)
    return sizes


def _parents(name: str) -> list[str]:
    parts = name.split(".")
    above = (".".join(parts[:count]) for count in range(1, len(parts)))
    return [module for module in above if module not in ("layers", "mtp")]


def _is_block(name: str) -> bool:
    return not _parents(name)
