"""The arithmetic that the model needs, whatever runs it."""

from model.architecture import Architecture
from parallel.setup import Setup


def decoder_weights(architecture: Architecture) -> int:
    """The elements of a decoder layer's four matrices."""
    heads = 2 * architecture.num_heads + 2 * architecture.num_kv_heads
    return architecture.hidden_size * (heads * architecture.head_dim + 3 * architecture.ffn_size)


def attention_flops(architecture: Architecture, seq_len: int) -> int:
    """One token's forward in one layer: two products over half of the sequence, on average."""
    return 2 * seq_len * architecture.num_heads * architecture.head_dim


def model_flops(setup: Setup, blocks: str | None = None) -> float:
    """The FLOPs of one step over all ranks, for these blocks or else the whole model.

    Recompute and masked attention do not count.
    """
    model = setup.architecture
    layer = 2 * decoder_weights(model) + attention_flops(model, setup.seq_len)
    forward = {
        "E": 0,
        "t": layer,
        "m": layer + 4 * model.hidden_size**2,
        "L": (1 + model.mtp_layers) * 2 * model.hidden_size * model.vocab_size,
    }
    tokens = setup.seq_len * setup.micro_batch_size * setup.microbatches * setup.dp
    return (
        3.0 * tokens * sum(forward[kind] for kind in (model.blocks if blocks is None else blocks))
    )
