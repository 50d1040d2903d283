"""Which parameters are frozen or quantized, and what LoRA trains in their place.

It rewrites the table that the blocks' specs fill, so no part has to know of it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from model.architecture import Architecture
from model.parameters import (
    EMBEDDING,
    HEAD,
    LAYER_WEIGHTS,
    NF4_BLOCK,
    NF4_WORDS,
    SCORE,
    Init,
    ParameterSpec,
    Spread,
)
from support.errors import UserError
from support.text import shown

Select = Callable[[Sequence[str], str], set[str]]  # the names that a key's patterns match


@dataclass(frozen=True)
class Tuning:
    frozen: frozenset[str] = frozenset()
    adapted: frozenset[str] = frozenset()
    rank: int = 0
    scale: float = 1.0  # of what an adapter adds
    tokens: tuple[int, ...] = ()  # the ids whose rows train, in ascending order
    with_tokens: frozenset[str] = frozenset()  # the embedding and the head, if rows of them train
    gate_up_rank: int = 0  # if set, an expert's gate and up share one A of this rank
    quantized: frozenset[str] = frozenset()
    sharing_a: frozenset[str] = frozenset()  # the matrices that `gate_up_rank` applies to

    def apply(self, specs: list[ParameterSpec]) -> list[ParameterSpec]:
        if not self.frozen:
            return specs
        modules = groupby(specs, key=lambda spec: spec.path.rpartition(".")[0])
        return [spec for module, own in modules for spec in self._of_module(module, list(own))]

    def factors(self, weight: str) -> tuple[str, str]:
        """The names of an adapted matrix's A and B."""
        a, b = adapter_names(weight)
        if weight in self.sharing_a:
            a, _ = adapter_names(f"{expert_of(weight)}.gate_up_proj")
        return a, b

    def _of_module(self, module: str, specs: list[ParameterSpec]) -> Iterator[ParameterSpec]:
        stacks = [list(stack) for _, stack in groupby(specs, key=lambda spec: spec.path)]
        mixed = [stack for stack in stacks if len({s.name in self.frozen for s in stack}) > 1]
        if mixed and not specs[0].linear:
            whole = module.rpartition(".")[0] if specs[0].expert else module
            raise UserError(
                f"model.freeze has only some of the matrices in {mixed[0][0].path}\n"
                f"Freeze all of {whole}, or none."
            )
        for stack in stacks:
            for index, spec in enumerate(stack):
                if mixed:  # a tensor trains as a whole, so each matrix gets its own layer
                    spec = replace(spec, path=f"{module}.{index}.{spec.path.rpartition('.')[2]}")
                trains = spec.spread.trains and spec.name not in self.frozen
                is_buffer = spec.spread.buffer or (spec.published_in_fp32 and not trains)
                spec = replace(spec, spread=spec.spread._replace(trains=trains, buffer=is_buffer))
                yield _packed(spec) if spec.name in self.quantized else spec
        adapted = [spec for spec in specs if spec.name in self.adapted]
        for dim, path in (1, f"{module}.lora_a"), (0, f"{module}.lora_b"):
            factors = (self._factor(spec, dim, path) for spec in adapted)
            yield from {factor.name: factor for factor in factors}.values()
        for spec in (spec for spec in specs if spec.name in self.with_tokens):
            # Every tp rank holds all of these rows, and uses those in its share of the vocabulary.
            spread = Spread(summed_over=(*spec.spread.summed_over, "tp"))
            name, shape = token_delta_name(spec.name), (len(self.tokens), spec.shape[1])
            yield ParameterSpec(
                name, shape, "zeros", f"{module}.token_delta", spread, role="adapter"
            )

    def _factor(self, matrix: ParameterSpec, dim: int, path: str) -> ParameterSpec:
        """The factor that shares `dim` with the matrix: A its inputs, and B its outputs."""
        rank = self.gate_up_rank if matrix.name in self.sharing_a else self.rank
        shape = (rank, matrix.shape[1]) if dim else (matrix.shape[0], rank)
        init: Init = "fan_in" if dim else "zeros"
        # If tp splits the matrix's other dimension, the factor is replicated.
        spread = matrix.spread if matrix.tp_dim in (None, dim) else Spread(None, ("dp", "tp"))
        name = self.factors(matrix.name)[1 - dim]
        return replace(
            matrix, name=name, shape=shape, init=init, path=path, spread=spread, role="adapter"
        )


def token_delta_name(weight: str) -> str:
    """The name of what is added to the rows of `Tuning.tokens` in the embedding or the head."""
    return f"{weight.removesuffix('.weight')}.token_delta"


def adapter_names(weight: str) -> tuple[str, str]:
    """The names of a weight's LoRA factors A and B, as peft spells them."""
    module = weight.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def packed_name(weight: str) -> str:
    return f"{weight}.nf4"


def unpacked_name(name: str) -> str:
    return name.removesuffix(".nf4")


def _packed(matrix: ParameterSpec) -> ParameterSpec:
    rows, columns = matrix.shape
    if columns % NF4_BLOCK:
        raise UserError(
            f"model.quantize=nf4 takes blocks of {NF4_BLOCK} inputs, and {matrix.name} has "
            f"{columns}\nRemove model.quantize."
        )
    shape = rows, columns // NF4_BLOCK * NF4_WORDS
    return replace(matrix, name=packed_name(matrix.name), shape=shape, role="nf4")


def choose_tuning(
    model: Architecture, table: dict[str, ParameterSpec], select: Select, fuses_experts: bool
) -> Tuning:
    """`table` is the untuned model's. `fuses_experts`: its files have one tensor for all."""
    lora, frozen = model.lora, select(model.freeze, "model.freeze")
    matrices = {
        name for name, spec in table.items() if spec.role in LAYER_WEIGHTS and spec.spread.trains
    }
    # Not the projection that joins a multi-token layer's inputs, nor one-row gates.
    inner = {name for name in matrices if ".proj." not in name and table[name].shape[0] > 1}
    quantizable = inner if model.quantize else set()
    if not lora.rank:
        return Tuning(frozenset(frozen), quantized=frozenset(quantizable & frozen))
    experts = {name for name in matrices if table[name].expert}
    targets = set() if lora.targets else inner - experts
    for pattern in lora.targets:
        allowed = matrices if "experts" in pattern.split(".") else matrices - experts
        if not (matches := select([pattern], "model.lora.targets") & allowed):
            raise UserError(
                f"model.lora.targets has {shown(pattern)}, which matches no linear layer\n"
                "Remove it. The embedding, the head and routers take no adapter, and routed "
                "experts only by an entry with the word experts."
            )
        targets |= matches
    depths = range(model.mtp_layers - (lora.full_mtp_layers or 0), model.mtp_layers)
    prefixes = tuple(f"mtp.{depth}." for depth in depths)
    in_full = {name for name in table if name.startswith((*prefixes, SCORE))} - frozen
    adapted = targets - frozen - in_full
    _check_whole_stacks([table[name] for name in experts], adapted)
    if lora.gate_up_rank is not None and not adapted & experts:
        raise UserError(
            "model.lora.gate_up_rank has no effect without adapters on experts\n"
            "Add experts to model.lora.targets, or remove it."
        )
    if lora.gate_up_rank == 0 and fuses_experts:
        raise UserError(
            f"model.lora.gate_up_rank=0 gives an adapter that peft cannot load into a "
            f"{model.family}\nRemove it."
        )
    # peft loads an expert's gate and up without its down only in the fused form.
    needs_fusing = fuses_experts or bool(without_down(map(table.__getitem__, adapted)))
    gate_up_rank = lora.rank * needs_fusing if lora.gate_up_rank is None else lora.gate_up_rank
    tokens = tuple(sorted(set(lora.tokens or ())))
    with_tokens = ({EMBEDDING, HEAD} & table.keys()) - frozen if tokens else set()
    return Tuning(
        frozenset(table.keys() - in_full),
        frozenset(adapted),
        lora.rank,
        (lora.alpha or 2 * lora.rank) / lora.rank,
        tokens,
        frozenset(with_tokens),
        gate_up_rank,
        frozenset(quantizable - in_full),
        frozenset(name for name in adapted if gate_up_rank and table[name].fused.parts > 1),
    )


def without_down(adapted: Iterable[ParameterSpec]) -> set[str]:
    """The experts whose gate and up have an adapter, and whose down has none."""
    both, down = set[str](), set[str]()
    for spec in (spec for spec in adapted if spec.expert):
        (both if spec.fused.parts > 1 else down).add(expert_of(spec.name))
    return both - down


def expert_of(weight: str) -> str:
    return weight.rsplit(".", 2)[0]


def _check_whole_stacks(experts: list[ParameterSpec], adapted: set[str]) -> None:
    """A layer's experts share their products, and so do each one's gate and up."""
    stacks = defaultdict(set)
    for spec in experts:
        stacks[spec.path].add(spec.name in adapted)
    if mixed := [path for path, kinds in stacks.items() if len(kinds) > 1]:
        raise UserError(
            f"model.lora.targets gives adapters to only some of the matrices in {min(mixed)}\n"
            "Name all experts of a layer, and their gate together with their up."
        )
