"""The assembled model: the specs that its family gives its blocks, and its parameter table."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, Self

from model.architecture import Architecture
from model.blocks.model_spec import ModelSpec
from model.families import Catalog
from model.families.family import Family
from model.families.tensors import Naming, TensorMap
from model.layout import Block, Layout
from model.parameters import NF4_BLOCK, ParameterSpec
from model.tuning import Tuning, choose_tuning
from support.errors import UserError
from support.text import shown, some


@dataclass(frozen=True)
class Model(Architecture):
    """An architecture, with all that follows once its family and parts are looked up."""

    # Not a config key, and never saved. It holds the families and parts that plug-ins have added.
    catalog: Catalog = field(default_factory=Catalog, compare=False, repr=False)

    @classmethod
    def of(cls, architecture: Architecture, catalog: Catalog) -> Self:
        return cls(**{key: getattr(architecture, key) for key in cls.key_names()}, catalog=catalog)

    @cached_property
    def specs(self) -> ModelSpec:
        return self.catalog.specs(self)

    @cached_property
    def whole_blocks(self) -> tuple[Block, ...]:
        return Layout((self.blocks,)).blocks[0]

    @cached_property
    def halved_blocks(self) -> tuple[Block, ...]:
        """The same, with each decoder layer as its two halves."""
        return Layout((self.blocks.replace("t", "af"),)).blocks[0]

    @cached_property
    def tuning(self) -> Tuning:
        if (base := self.untuned) is self:
            return Tuning()
        fuses = bool(self.lora.targets) and any(at.in_stack for at in base.map_tensors().values())
        return choose_tuning(self, model_parameters(base), partial(select_parameters, base), fuses)

    @cached_property
    def all_parameters(self) -> dict[str, ParameterSpec]:
        """Its table, and the matrices whose place NF4's words have taken in it."""
        return (model_parameters(self.untuned) if self.quantize else {}) | model_parameters(self)

    @cached_property
    def spellings(self) -> dict[str, tuple[str, str]]:
        """Each parameter's own name and its published one, between dots."""
        published = self.map_tensors()
        return {
            name: (f".{name}.", f".{published[name].tensor if name in published else name}.")
            for name in model_parameters(self)
        }

    @cached_property
    def nf4_blocks_across_tp(self) -> dict[str, int]:
        """The blocks in a row of each quantized matrix whose rows tp cuts."""
        return {
            name: spec.shape[1] // NF4_BLOCK
            for name, spec in self.all_parameters.items()
            if name in self.tuning.quantized and spec.tp_dim == 1
        }

    def map_tensors(
        self,
        stored: Collection[str] = (),
        family: Family | None = None,
        naming: Naming | None = None,
    ) -> TensorMap:
        """Where its parameters lie in published files: its own family's, or those of `family`."""
        naming = naming or Naming.found_in(stored)
        shapes = {name: spec.shape for name, spec in model_parameters(self.untuned).items()}
        plain = set(filter(None, map(naming.plain, stored)))
        tensors = (family or self.catalog.family(self)).map_tensors(self, shapes, plain)
        return {name: at._replace(tensor=naming.spell(at.tensor)) for name, at in tensors.items()}

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is cached, which may hold a plug-in's lambda. A rank makes it again."""
        return {each.name: getattr(self, each.name) for each in fields(self)}


def block_parameters(model: Model, block: Block) -> list[ParameterSpec]:
    """Every parameter that a block uses, shared ones included."""
    specs = model.specs
    return model.tuning.apply(specs[block].parameters(specs.path(block)))


def stage_parameters(model: Model, layout: Layout, stage: int) -> list[ParameterSpec]:
    return [spec for block in layout.blocks[stage] for spec in block_parameters(model, block)]


def frozen_blocks(model: Model) -> frozenset[Block]:
    """The blocks and halves that come before the first that trains. They need no backward pass."""

    def is_frozen(block: Block) -> bool:
        return not any(spec.spread.trains for spec in block_parameters(model, block))

    orders = model.whole_blocks, model.halved_blocks if model.specs.can_cut_layers else ()
    return frozenset(block for order in orders for block in takewhile(is_frozen, order))


def model_parameters(model: Model) -> dict[str, ParameterSpec]:
    """Each logical parameter once, by name, in the model's order."""
    table: dict[str, ParameterSpec] = {}
    for spec in stage_parameters(model, Layout((model.blocks,)), 0):
        first = table.setdefault(spec.name, spec)
        if first is not spec and not (first.spread == spec.spread and spec.spread.shared):
            raise UserError(
                f"{first.path} and {spec.path} are both the parameter {spec.name}\n"
                "Give each its own name, or both one Spread that is summed over pp."
            )
    return table


def select_parameters(model: Model, patterns: Sequence[str], key: str) -> set[str]:
    """A pattern may be any run of a name's dotted words: `mlp`, `layers.0` or `layers.*.mlp`.

    Names may be ours or the published ones. `key` is the setting to blame.
    """
    selected: set[str] = set()
    for pattern in patterns:
        matches = {
            name
            for name, spelt in model.spellings.items()
            if any(fnmatchcase(each, f"*.{pattern}.*") for each in spelt)
        }
        if not matches:
            raise UserError(
                f"{key} has {shown(pattern)}, which matches no parameter\n"
                f"Give a part of a name, or a wildcard, over {some([*model.spellings], 4)}"
            )
        selected |= matches
    return selected
