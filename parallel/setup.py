"""What a run computes and over which ranks, with nothing left unset."""

from dataclasses import dataclass

from model.architecture import Architecture


@dataclass(frozen=True)
class Setup:
    """All that the planner and the ranks need, except the layout and the schedule."""

    architecture: Architecture
    seq_len: int
    micro_batch_size: int
    microbatches: int  # of one pipeline, in one step
    pp: int = 1
    dp: int = 1
    tp: int = 1
    sequence_parallel: bool = False
    overlap_p2p: bool = True
    shard: str = "none"
    fsdp_units: frozenset[str] = frozenset()  # module names, where shard is "full"
    recompute: str = "none"
    offload: bool = False
    mask_documents: bool = False
    compile: bool = False
    device: str = "cpu"
    precision: str = "fp32"
    device_tflops: float | None = None
    link_gbps: float | None = None
    matmul_tflops: float | None = None
    dp_gbps: float | None = None
    tp_gbps: float | None = None
    ranks_per_gpu: float = 1  # on average; more than 1 only with parallel.share_gpus

    @property
    def world_size(self) -> int:
        return self.pp * self.dp * self.tp

    @property
    def boundary_shape(self) -> tuple[int, int]:
        """The shape of a hidden state between blocks, and so of each transfer."""
        tokens = self.micro_batch_size * self.seq_len
        rows = tokens // self.tp if self.sequence_parallel else tokens
        return rows, self.architecture.hidden_size
