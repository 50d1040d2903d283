"""The bytes of one micro-batch on one rank. This mirrors what the blocks in model/ keep."""

import math
from typing import NamedTuple

from model.parameters import aligned, head_chunk_tokens
from parallel.setup import Setup

_CUBLAS_WORKSPACE = 32 << 20  # an H100's


class Footprint(NamedTuple):
    """A block's or a stage's activation memory."""

    saved: int = 0  # from forward to backward
    deferred: int = 0  # from backward_input to backward_weight
    forward_scratch: int = 0  # on top of these, while the pass runs
    backward_scratch: int = 0
    split_scratch: int = 0  # the same for backward_input
    offloadable: int = 0  # the part of `saved` that leaves the device with parallel.offload

    @property
    def resident(self) -> int:
        return self.saved - self.offloadable


class Activations:
    def __init__(self, setup: Setup) -> None:
        self.setup, model = setup, setup.architecture
        self.element = 2 if setup.precision == "bf16" else 4
        self.tokens = setup.micro_batch_size * setup.seq_len
        self.depths = 1 + model.mtp_layers
        self.vocabulary = aligned(math.ceil(model.vocab_size / setup.tp))
        column = self.tokens * self.element

        # The sizes of the tensors that a decoder layer is made of.
        self.hidden = math.prod(setup.boundary_shape) * self.element
        self.all_rows = column * model.hidden_size  # the same, gathered over tp
        self.query = column * model.num_heads * model.head_dim // setup.tp
        self.qkv = self.query + 2 * column * model.num_kv_heads * model.head_dim // setup.tp
        self.ffn = column * math.ceil(model.ffn_size / setup.tp)
        self._norm_scales = 4 * setup.boundary_shape[0]

        layer = self._decoder()
        self.blocks = {
            "E": Footprint(0, self.hidden, self.all_rows, self.all_rows * 4 // self.element),
            "t": layer,
            "m": self._multi_token(layer),
            "L": self._head(),
        }

    def stage(self, kinds: str, incoming: int) -> Footprint:
        """For a stage that receives `incoming` hidden states."""
        blocks = [self.blocks[kind] for kind in kinds]
        forward = backward = split = 0
        saved = deferred = 0  # by the blocks after this one, which also keep its output
        for block in reversed(blocks):
            forward = max(forward, block.forward_scratch - saved)
            backward = max(backward, block.backward_scratch - saved)
            # A split backward frees little on its way: it trades saved tensors for gradients.
            split = max(split, block.split_scratch + deferred - saved)
            saved += block.saved + self.hidden
            deferred += block.deferred
        saved -= self.hidden * bool(blocks)  # the first block's input is the stage's
        leaves = self.setup.offload and self.setup.device != "cpu"  # which is its own host
        kept = incoming * self.hidden + saved
        return Footprint(kept, deferred, forward, backward, split, saved * leaves)

    def step_data(self, reads_tokens: bool) -> int:
        """The RoPE table, a whole step's tokens and targets, and the kernels' workspaces."""
        rope = self.tokens * self.setup.architecture.head_dim * self.element * 2
        tensors = (2 * self.depths + 1) * reads_tokens + self.setup.mask_documents
        workspace = _CUBLAS_WORKSPACE if self.setup.device == "cuda" else 0
        return workspace + rope + tensors * 8 * self.tokens * self.setup.microbatches

    def _kept(self, recompute: str) -> int:
        """What a decoder layer saves besides its input."""
        if recompute == "full":
            return 0
        setup, model = self.setup, self.setup.architecture
        head_scalars = 4 * self.tokens * model.num_heads // setup.tp
        attention = self.qkv + self.query + head_scalars
        if model.qk_norm:
            attention += self.qkv + head_scalars * 2
        flash = setup.device == "cuda" and setup.precision == "bf16"
        if setup.mask_documents and not flash:
            attention += self.query  # each document's output, besides their concatenation
        if setup.device == "cuda" and not flash:
            attention += 2 * self.query  # keys and values, repeated for each query head
        remade = 0 if recompute == "selective" else 2 * self.hidden + self.ffn
        return attention + self.hidden + 2 * self._norm_scales + 2 * self.ffn + remade

    def _decoder(self) -> Footprint:
        setup, hidden, ffn = self.setup, self.hidden, self.ffn
        saved, whole = self._kept(setup.recompute), self._kept("none")
        # Each linear layer's input and its output's gradient.
        deferred = 2 * hidden + 2 * self.all_rows + self.query + self.qkv + 3 * ffn
        gathered = self.all_rows * setup.sequence_parallel
        slopes = setup.recompute == "none" and not setup.compile  # saved in place of its input
        remade = hidden + ffn if setup.recompute == "selective" else 0
        again = whole if setup.recompute == "full" else 0
        unsaved = 2 * hidden + 3 * ffn if again else remade + 2 * ffn * slopes
        forward = unsaved + hidden + gathered

        # Backward is fullest in the SwiGLU, at the gathers after it, or in attention.
        swiglu = ffn if slopes else 3 * ffn
        flash = setup.device != "cpu"  # keeps the queries' gradient in fp32, and repeats heads
        attention = hidden + max(flash * 5 * self.query + self.qkv, 2 * self.qkv)
        mlp_saved = 3 * ffn + 2 * hidden - remade
        backward = max(
            (ffn if slopes or remade else 0) + (0 if slopes else 2 * ffn) + gathered * slopes,
            2 * gathered + hidden + remade - ffn,
            attention - mlp_saved,
        )
        split = max(swiglu + ffn * bool(remade), attention - hidden + remade + gathered) + gathered
        return Footprint(
            saved, deferred, forward, hidden + again + backward, hidden + again + split
        )

    def _multi_token(self, layer: Footprint) -> Footprint:
        # The embedded tokens, the two joined norms, and their projection.
        saved = 4 * self.hidden + 2 * self._norm_scales
        return layer._replace(saved=layer.saved + saved, deferred=layer.deferred + 4 * self.hidden)

    def _head(self) -> Footprint:
        per_logit = self.element
        if self.element == 2 and not self.setup.compile:  # fp32 exponentials, and a CPU's casts
            per_logit += 8 if self.setup.device == "cpu" else 4
        logits = head_chunk_tokens(self.tokens) * self.vocabulary * per_logit
        gathered = 2 * self.all_rows if self.setup.sequence_parallel else 0
        saved = self.depths * (self.hidden + self._norm_scales)
        if self.setup.shard == "full":  # the weight's gradient waits for backward to reach FSDP
            saved += 4 * self.vocabulary * self.setup.architecture.hidden_size
        forward = logits + gathered + self.depths * self.hidden
        return Footprint(saved, 0, forward, 3 * self.hidden, 3 * self.hidden)
