"""DeepSeek's and GLM's files hold multi-token layers as extra decoder layers."""

from model.architecture import Architecture
from model.parameters import EMBEDDING

_PARTS = {
    "embedding_norm": "enorm.",
    "hidden_norm": "hnorm.",
    "proj": "eh_proj.",
    "output_norm": "shared_head.norm.",
    "layer": "",
}


def as_further_layer(name: str, num_layers: int) -> str:
    if not name.startswith("mtp."):
        return name
    _, depth, part, rest = name.split(".", 3)
    return f"layers.{num_layers + int(depth)}.{_PARTS[part]}{rest}"


def mtp_copies(model: Architecture) -> dict[str, str]:
    """The extra names under which each multi-token layer repeats the embedding and the head."""
    head = EMBEDDING if model.tie_embeddings else "lm_head.weight"
    return {
        f"model.layers.{model.num_layers + depth}.{copy}.weight": original
        for depth in range(model.mtp_layers)
        for copy, original in (("embed_tokens", EMBEDDING), ("shared_head.head", head))
    }
