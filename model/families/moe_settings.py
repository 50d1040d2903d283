"""The expert settings that the families spell alike, and checks on expert groups."""

from conf.schema import MoeShape
from model.architecture import Architecture
from model.families.settings import Settings, Unsupported

_MOST_EXPERTS = 1023  # the limit of a GPU's grouped matrix product


def read_experts(config: Settings, count_key: str, width_key: str) -> MoeShape:
    """transformers reads `num_local_experts` in the place of each family's own key."""
    count_key = "num_local_experts" if config.get("num_local_experts") else count_key
    moe = MoeShape(config.count(count_key), config.count("num_experts_per_tok"))
    moe.ffn_size = config.count(width_key)
    if moe.experts > _MOST_EXPERTS:
        raise Unsupported(f"{count_key} is over the limit of {_MOST_EXPERTS:,}")
    if moe.top_k > moe.experts:
        raise Unsupported(f"num_experts_per_tok is more than {count_key}")
    return moe


def expert_width(model: Architecture) -> int:
    if not model.moe.experts:
        raise Unsupported("needs experts")
    return model.moe.ffn_size or model.ffn_size


def group_problem(moe: MoeShape) -> str | None:
    if moe.top_groups > moe.groups:
        return f"the best {moe.top_groups} of {moe.groups} groups are to be chosen"
    size = moe.experts // moe.groups
    if moe.experts % moe.groups or (size < 2 and moe.top_groups < moe.groups):
        return f"{moe.experts} experts do not form {moe.groups} equal groups of two or more"
    if moe.top_k > size * moe.top_groups:
        return f"a token needs {moe.top_k} experts, and may choose from {size * moe.top_groups}"
    return None
