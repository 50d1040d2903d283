"""The bytes of one micro-batch on one rank. This mirrors what the blocks in model/ keep."""

import math
from typing import NamedTuple

from model.parameters import head_chunk_tokens
from parallel.setup import Setup


class Footprint(NamedTuple):
    """A block's or a stage's activation memory."""

    saved: int = 0  # from forward to backward
    deferred: int = 0  # from backward_input to backward_weight
    forward_scratch: int = 0  # on top of these, while the pass runs
    backward_scratch: int = 0


class Activations:
    def __init__(self, setup: Setup) -> None:
        self.setup, model = setup, setup.architecture
        self.element = 2 if setup.precision == "bf16" else 4
        self.tokens = setup.micro_batch_size * setup.seq_len
        self.depths = 1 + model.mtp_layers
        self.vocabulary = math.ceil(model.vocab_size / setup.tp)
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
        # Each block's input is kept. The stage's own output is not, and `L` has none.
        between = max(0, len(kinds) - 1) * self.hidden
        inputs = incoming * self.hidden
        saved = between + sum(block.saved for block in blocks)
        forward = max((block.forward_scratch for block in blocks), default=0)
        backward = max((block.backward_scratch for block in blocks), default=0)
        deferred = sum(block.deferred for block in blocks)
        if not self.setup.offload:
            return Footprint(inputs + saved, deferred, forward, backward)
        if self.setup.device == "cpu":  # the host's memory is the device's
            return Footprint(2 * inputs + saved, deferred, forward, backward)
        return Footprint(inputs, deferred, forward + saved, backward + inputs + saved)

    def step_data(self, reads_tokens: bool) -> int:
        """The RoPE table, and a whole step's tokens and targets."""
        rope = self.tokens * self.setup.architecture.head_dim * self.element * 3 // 2
        tensors = (2 * self.depths + 1) * reads_tokens + self.setup.mask_documents
        return rope + tensors * 8 * self.tokens * self.setup.microbatches

    def _kept(self, recompute: str) -> int:
        """What a decoder layer saves besides its input."""
        if recompute == "full":
            return 0
        setup, model = self.setup, self.setup.architecture
        head_scalars = 4 * self.tokens * model.num_heads // setup.tp
        attention = self.qkv + self.query + head_scalars
        if model.qk_norm:
            attention += self.qkv + head_scalars * 2
        flash = setup.device != "cpu" and setup.precision == "bf16"
        if setup.mask_documents and not flash:
            attention += self.query  # each document's output, besides their concatenation
        if setup.device != "cpu" and (setup.mask_documents or not flash):
            attention += 2 * self.query  # keys and values, repeated for each query head
        remade = 0 if recompute == "selective" else 2 * self.hidden + self.ffn
        return attention + self.hidden + 2 * self._norm_scales + 2 * self.ffn + remade

    def _decoder(self) -> Footprint:
        saved, whole = self._kept(self.setup.recompute), self._kept("none")
        # Each linear layer's input and its output's gradient.
        deferred = 2 * self.hidden + 2 * self.all_rows + self.query + self.qkv + 3 * self.ffn
        swiglu = (2 if self.setup.compile else 4) * self.ffn
        backward = self.hidden + max(swiglu, 2 * self.qkv) + whole - saved
        if self.setup.recompute == "selective":
            backward -= 2 * self.hidden  # remade one at a time, after the SwiGLU's peak
        return Footprint(saved, deferred, whole - saved + self.all_rows + self.hidden, backward)

    def _multi_token(self, layer: Footprint) -> Footprint:
        # The embedded tokens, the two joined norms, and their projection.
        saved = 4 * self.hidden + 2 * self._norm_scales
        return layer._replace(saved=layer.saved + saved, deferred=layer.deferred + 4 * self.hidden)

    def _head(self) -> Footprint:
        per_logit = 4 if self.element == 4 else 6  # in bf16, there is an fp32 copy too
        logits = head_chunk_tokens(self.tokens) * self.vocabulary * per_logit
        gathered = 2 * self.all_rows if self.setup.sequence_parallel else 0
        saved = self.depths * (self.hidden + self._norm_scales)
        if self.setup.shard == "full":  # the weight's gradient waits for backward to reach FSDP
            saved += 4 * self.vocabulary * self.setup.architecture.hidden_size
        return Footprint(saved, 0, logits + gathered + self.depths * self.hidden, 3 * self.hidden)
