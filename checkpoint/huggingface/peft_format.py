"""peft's files: where our adapters lie in them, and the settings that an adapter amounts to."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import InvalidVersion, Version

from checkpoint.huggingface.repository import ADAPTER_CONFIG, INDEX, SINGLE, Repository
from conf.schema import LoraConfig
from model.assembled import Model, model_parameters, select_parameters
from model.families.family import Family
from model.families.settings import Settings, Unsupported
from model.families.tensors import MTP, Naming, Shapes
from model.parameters import EMBEDDING, HEAD, LAYER_WEIGHTS, ParameterSpec
from model.tuning import adapter_names, expert_of, token_delta_name, without_down
from support.log import log
from support.text import shown

WEIGHTS, PREFIX = "adapter_model.safetensors", "base_model.model."
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
# These only choose what gets an adapter, which the tensors tell, or leave its function alone.
_DESCRIPTIVE = {
    *("auto_mapping", "peft_version", "inference_mode", "base_model_name_or_path", "revision"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    *("ensure_weight_tying", "unsloth_fixed", "loraplus_lr_ratio", "lorap_lr_ratio"),
    *("lorap_emb_lr", "lora_dtype"),
}
_READ = {"r", "lora_alpha", "use_rslora", "lora_dropout", "trainable_token_indices"}
_READ |= {"rank_pattern", "alpha_pattern"}
# Any other option must be empty, or have one of these values. Other inits rewrite the base.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class PeftSlice(NamedTuple):
    """One of our trained tensors, as `rows` and `columns` of one of peft's."""

    tensor: str
    shape: tuple[int, ...]  # of peft's
    rows: Sequence[int]
    columns: slice = slice(None)


@dataclass(frozen=True)
class PeftAdapter:
    file: Path
    model: Model  # the base, with the settings of this adapter
    places: dict[str, PeftSlice]


def module_of(name: str, family: Family, naming: Naming) -> str:
    return naming.spell(family.published_name(name)).removesuffix(".weight")


def _stack_of(matrix: ParameterSpec, family: Family, naming: Naming) -> str:
    """The parameter in which transformers holds this matrix for all experts."""
    module, kind = module_of(matrix.name, family, naming).rsplit(".", 2)[0], matrix.fused.name
    return f"{module.replace('.block_sparse_moe.', '.mlp.')}.{kind}"  # as only Mixtral's files say


def adapter_places(model: Model, family: Family, naming: Naming) -> dict[str, PeftSlice]:
    """Experts whose gate and up share an A take peft's fused form, and others a module each."""
    tuning, table, published = model.tuning, model.all_parameters, model.map_tensors((), family)
    places, alone = {}, without_down(map(table.__getitem__, tuning.adapted))
    for name in sorted(name for name in tuning.adapted if not name.startswith(MTP)):
        (a, b), rows = tuning.factors(name), published[name].rows
        (rank, inputs), outputs = table[a].shape, table[b].shape[0]
        if not (tuning.gate_up_rank and (expert := table[name].expert)):
            theirs = adapter_names(PREFIX + module_of(name, family, naming))
            places[a] = PeftSlice(theirs[0], (rank, inputs), range(rank))
            places[b] = PeftSlice(theirs[1], (outputs, rank), rows or range(outputs))
            continue
        (number, count), fused = expert, table[name].fused
        module = PREFIX + _stack_of(table[name], family, naming).rpartition(".")[0]
        # peft wraps the module once for each parameter, so gate and up's wrapper may be inside.
        is_inner = fused.parts > 1 and expert_of(name) not in alone
        theirs = adapter_names(f"{module}.base_layer" if is_inner else module)
        start = outputs * fused.place
        own = range(number * rank, (number + 1) * rank)
        places[a] = PeftSlice(theirs[0], (count * rank, inputs), own)
        shape = outputs * fused.parts, count * rank
        rows = rows or range(start, start + outputs)
        places[b] = PeftSlice(theirs[1], shape, rows, slice(number, None, count))
    for name in sorted(tuning.with_tokens):
        # Despite its name, peft's tensor holds the rows themselves, in the order of its config.
        delta, order = token_delta_name(name), list(dict.fromkeys(model.lora.tokens or ()))
        tensor = PREFIX + module_of(name, family, naming) + _TOKEN_ROWS
        places[delta] = PeftSlice(tensor, table[delta].shape, list(map(order.index, tuning.tokens)))
    return places


def adapter_targets(model: Model, family: Family, naming: Naming) -> dict[str, Any]:
    """The keys of peft's config that say what has an adapter."""
    tuning, modules, stacks = model.tuning, set(), set()
    for name in (name for name in tuning.adapted if not name.startswith(MTP)):
        module = module_of(name, family, naming)
        if not (spec := model.all_parameters[name]).expert:
            modules.add(module)
        elif tuning.gate_up_rank:
            stacks.add(_stack_of(spec, family, naming))
        else:  # peft finds the stack by this name, and joins the experts' adapters for it
            experts = _stack_of(spec, family, naming).rpartition(".")[0]
            modules.add(f"{experts}.{module.rpartition('.')[2]}")
    keys: dict[str, Any] = {"target_modules": sorted(modules)}
    if stacks:
        keys["target_parameters"] = sorted(stacks)
    if any("gate_up" in each for each in stacks) and tuning.gate_up_rank != tuning.rank:
        keys["rank_pattern"] = {r".*\.gate_up_proj": tuning.gate_up_rank}
        keys["alpha_pattern"] = {r".*\.gate_up_proj": tuning.scale * tuning.gate_up_rank}
    return keys


def base_of(repository: Repository) -> str | None:
    """The model under an adapter, as `model.init_from` takes it. None if this is no adapter."""
    if not repository.has(ADAPTER_CONFIG) or repository.has(INDEX) or repository.has(SINGLE):
        return None
    config = repository.json(ADAPTER_CONFIG) or {}
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (base and isinstance(base, str)):
        raise repository.error(
            "this adapter names no base model",
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG}.",
        )
    return f"{base}@{revision}" if revision and not Path(base).exists() else base


def read_adapter(repository: Repository, base: Model) -> PeftAdapter:
    """It reads the names and shapes of the tensors, and none of their values."""
    config, family = Settings(repository.json(ADAPTER_CONFIG) or {}), base.catalog.family(base)
    try:
        _check_options(config)
        file, shapes = _stored_shapes(repository)
        prefixes = "model.language_model.", "language_model.model."
        found = (p for p in prefixes if any(name.startswith(PREFIX + p) for name in shapes))
        naming = Naming(next(found, "model."))
        model = _with_adapter(base, config, shapes, naming)
    except Unsupported as error:
        raise repository.error(
            f"in its {ADAPTER_CONFIG}, {error}",
            "Merge the adapter with peft's merge_and_unload, and give the result.",
        ) from error
    places = adapter_places(model, family, naming)
    expected = {place.tensor: place.shape for place in places.values()}
    if base.tie_embeddings:  # peft may repeat the embedding's rows
        shapes.pop(PREFIX + module_of(HEAD, family, naming) + _TOKEN_ROWS, None)
    for name in sorted(
        name for name in shapes | expected if shapes.get(name) != expected.get(name)
    ):
        problem = f"{name} is {shapes.get(name, 'missing')}, and should be {expected.get(name)}"
        raise repository.error(
            problem if name in expected else f"{name} is no adapter of a layer's matrix",
            "Routers, the embedding and the head take no adapter here. If it names the right base, "
            "merge it with peft's merge_and_unload, and give the result.",
        )
    if config.get("lora_dropout"):
        log.info(f"{shown(repository.name)} had lora_dropout. Training goes on without dropout.")
    return PeftAdapter(file, model, places)


def _check_options(config: Settings) -> None:
    for key, value in config.items():
        if value and key not in _DESCRIPTIVE | _READ and value not in _ALLOWED.get(key, ()):
            raise Unsupported(f"{key} is {value!r}, which Pipeloom does not compute")


def _stored_shapes(repository: Repository) -> tuple[Path, Shapes]:
    if not (file := repository.file(WEIGHTS)):
        raise repository.error(
            f"it has no {WEIGHTS}",
            "Pipeloom never loads pickle (.bin) files. If you trust it, save it again with peft.",
        )
    with repository.open_tensors(file, "np") as stored:
        names = stored.offset_keys()
        return file, {name: tuple(stored.get_slice(name).get_shape()) for name in names}


def _with_adapter(base: Model, config: Settings, shapes: Shapes, naming: Naming) -> Model:
    family, rank = base.catalog.family(base), config.count("r")
    table, adapted, gate_up_rank = model_parameters(base), set(), None
    for name, spec in table.items():
        if spec.role not in LAYER_WEIGHTS or name.startswith(MTP):
            continue
        if adapter_names(PREFIX + module_of(name, family, naming))[0] in shapes:
            adapted.add(name)
            gate_up_rank = 0 if spec.expert else gate_up_rank
        elif spec.expert:
            module = _stack_of(spec, family, naming).rpartition(".")[0]
            outputs, inputs = spec.shape[0] * spec.fused.parts, spec.shape[1]
            for a, b in map(adapter_names, (PREFIX + module, f"{PREFIX}{module}.base_layer")):
                if (shapes.get(b, ())[:1], shapes.get(a, ())[1:]) == ((outputs,), (inputs,)):
                    adapted.add(name)
                    is_down, own = spec.fused.parts == 1, shapes[a][0] // spec.expert[1]
                    gate_up_rank = (gate_up_rank or rank) if is_down else own
    if not adapted:
        raise Unsupported("no target is a matrix of its base's layers")
    if gate_up_rank and _swaps_fused_factors(config) and family.name != "gpt_oss":
        raise Unsupported("peft_version is before 0.19.1, which swapped the factors of experts")
    alpha = config.number("lora_alpha", 8)
    _check_patterns(config, rank, alpha, gate_up_rank)
    tokens, freeze = _token_rows(config, base)
    alpha *= math.sqrt(rank) if config.get("use_rslora") else 1
    targets = _as_patterns(adapted, base)
    lora = LoraConfig(rank, float(alpha), targets, tokens, gate_up_rank=gate_up_rank)
    return replace(base, lora=lora, freeze=freeze)


def _swaps_fused_factors(config: Settings) -> bool:
    try:
        return Version(str(config.get("peft_version")).partition("@")[0]) < Version("0.19.1")
    except InvalidVersion:  # then the shapes tell
        return False


def _check_patterns(config: Settings, rank: int, alpha: float, gate_up_rank: int | None) -> None:
    """Only the fused gate and up may have another rank, at the same scale, as peft gives them."""
    ratio = (gate_up_rank or rank) / rank
    scaled = math.sqrt(ratio) if config.get("use_rslora") else ratio
    for key, usual, own in ("rank_pattern", rank, ratio), ("alpha_pattern", alpha, scaled):
        given = config.group(key)
        is_odd = any(
            not isinstance(value, int | float)
            or not math.isclose(value, usual * (own if "gate_up_proj" in pattern else 1))
            for pattern, value in given.items()
        )
        if is_odd or (own != 1 and not given):
            raise Unsupported(f"{key} gives its matrices several ranks or scales")


def _token_rows(config: Settings, base: Model) -> tuple[list[int] | None, list[str]]:
    """The ids whose rows train, and which of the embedding and the head has none."""
    if not (given := config.get("trainable_token_indices")):
        return None, []
    by_module = given if isinstance(given, dict) else {"embed_tokens": given}
    ids, *others = by_module.values()
    are_ids = isinstance(ids, list) and all(type(each) is int and each >= 0 for each in ids)
    if not are_ids or any(each != ids for each in others):
        raise Unsupported("trainable_token_indices is not one list of ids for all its modules")
    named = {HEAD if module.endswith("lm_head") else EMBEDDING for module in by_module}
    return ids, [] if base.tie_embeddings else sorted({EMBEDDING, HEAD} - named)


def _as_patterns(adapted: Collection[str], base: Model) -> list[str]:
    """Entries of `model.lora.targets` for these matrices, with * where all layers agree."""
    names = {re.sub(r"experts\.\d+", "experts.*", name.removesuffix(".weight")) for name in adapted}
    kinds: dict[str, list[str]] = {}
    for name in sorted(names):
        kinds.setdefault(re.sub(r"^layers\.\d+", "layers.*", name), []).append(name)
    patterns = []
    for kind, own in kinds.items():
        matches = select_parameters(base, [f"{kind}.weight"], "model.lora.targets")
        is_everywhere = all(name in adapted or name.startswith(MTP) for name in matches)
        patterns += [kind] if is_everywhere else own
    return patterns
