"""Every config key, with its type, default, limits and a line of help."""

from copy import deepcopy
from dataclasses import dataclass, field
from enum import IntEnum
from types import MappingProxyType
from typing import Any

from conf.values import Group, with_keys

MOST_RANKS, _MOST_LAYERS = 2**20 - 1, 4096
OPTIONS = ("model.options.", "objective.options.")  # any name may follow these


class SetBy(IntEnum):
    """Where a value comes from. Each overrules those before it."""

    SCHEMA = 0
    JOB = 1  # the defaults for this kind of job
    RUN = 2  # the run that the job continues
    PRESET = 3  # one of Pipeloom's config files
    FILE = 4  # one of the user's
    COMMAND = 5


def key(default: Any, about: str, **limits: Any) -> Any:
    """A config key. `limits` are `choices` and the bounds in conf/values.py.

    Plug-ins can add to the `choices` of a key that is `extensible`.
    """
    metadata = {"about": about, **limits}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class RopeConfig(Group):
    kind: str = key("default", "RoPE scaling", choices=("default", "linear", "llama3", "yarn"))
    theta: float = key(10000.0, "Base of the frequencies", above=1)
    factor: float = key(1.0, "How far scaling stretches the context", above=0)
    original_positions: int | None = key(None, "llama3, yarn: context before scaling", minimum=1)
    low_freq_factor: float = key(1.0, "llama3: fewer turns than this are scaled", above=0)
    high_freq_factor: float = key(4.0, "llama3: more turns than this are kept", above=0)
    beta_fast: float = key(32.0, "yarn: more turns than this are kept", above=0)
    beta_slow: float = key(1.0, "yarn: fewer turns than this are scaled", above=0)
    truncate: bool = key(True, "yarn: round the ramp's ends to whole dimensions")
    attention_factor: float | None = key(None, "yarn: scale; unset: 0.1 ln(factor) + 1", above=0)


@dataclass
class MoeShape(Group):
    """The keys of `model.moe` that define the architecture, and so must match loaded weights."""

    experts: int = key(0, "Routed experts in a layer; 0: a dense model", minimum=0, below=1024)
    top_k: int = key(2, "Experts that each token goes to", minimum=1)
    ffn_size: int | None = key(None, "Width of an expert; unset: model.ffn_size", minimum=1)
    shared_ffn_size: int = key(0, "Width of the expert that all tokens go to", minimum=0)
    dense_layers: int = key(0, "Leading layers without experts", minimum=0)
    also_dense: list[int] | None = key(None, "Later layers without experts, from 0", minimum=0)
    scoring: str | None = key(
        None, "The router's score function; unset: the family's", choices=("softmax", "sigmoid")
    )
    normalize: bool = key(True, "Make a token's top_k weights sum to 1")
    scale: float = key(1.0, "Factor on the routed experts' weights", above=0)
    groups: int = key(1, "Number of equal groups of experts", minimum=1)
    top_groups: int = key(1, "Groups from which a token may choose its experts", minimum=1)


@dataclass
class MoeConfig(MoeShape):
    balance_weight: float | None = key(
        None, "Weight of the balance loss; unset: 0 for a published model", minimum=0
    )
    z_weight: float | None = key(None, "Weight of the router's z-loss; unset: 0", minimum=0)
    bias_rate: float | None = key(
        None, "Step of the router's bias; unset: 1e-3 for a fresh sigmoid router, or 0", minimum=0
    )


@dataclass
class LoraConfig(Group):
    rank: int = key(0, "Rank of the adapters; 0: no LoRA", minimum=0)
    alpha: float | None = key(None, "Adapters are scaled by alpha / rank; unset: 2 × rank", above=0)
    targets: list[str] = key([], "Matrices to adapt; unset: those of attention and dense MLPs")
    tokens: list[int] | None = key(
        None, "Ids whose embedding and head rows train too; unset: new and unlearnt ones", minimum=0
    )
    full_mtp_layers: int | None = key(
        None, "The last multi-token layers that train in full; unset: fresh ones", minimum=0
    )
    gate_up_rank: int | None = key(
        None, "Rank of an adapter that an expert's gate and up share; 0: one each", minimum=0
    )


@dataclass
class ModelConfig(Group):
    init_from: str | None = key(None, "A model or a peft adapter: its Hugging Face name or folder")
    family: str = key(
        "llama",
        "The model's architecture",
        choices=(
            *("llama", "mistral", "qwen2", "qwen3", "gemma3"),
            *("mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "glm4_moe"),
            *("qwen3_5", "qwen3_5_moe", "qwen3_next", "gpt_oss", "gemma4"),
        ),
        extensible=True,
    )
    num_layers: int | None = key(
        None, "Decoder layers; unset: the layout's", minimum=0, maximum=_MOST_LAYERS
    )
    default_layers: int = key(
        8, "Decoder layers if nothing else sets them", minimum=1, maximum=_MOST_LAYERS
    )
    mtp_layers: int | None = key(
        None, "Multi-token layers; unset: the layout's, or 0", minimum=0, maximum=64
    )
    mtp_loss_weight: float = key(0.1, "Weight of the mean multi-token loss", minimum=0)
    hidden_size: int = key(64, "Width of the residual stream", minimum=1)
    num_heads: int = key(4, "Query heads", minimum=1)
    num_kv_heads: int | None = key(None, "Key and value heads; unset: num_heads", minimum=1)
    head_dim: int | None = key(None, "Width of a head; unset: hidden_size / num_heads", minimum=2)
    ffn_size: int = key(192, "Width of the feed-forward network", minimum=1)
    vocab_size: int | None = key(None, "Rows of the embedding; unset: the tokenizer's", minimum=2)
    tie_embeddings: bool = key(False, "Use the embedding as the head")
    norm_eps: float = key(1e-5, "Epsilon of RMSNorm", above=0)
    init_std: float = key(0.02, "Standard deviation of fresh weights", above=0)
    max_positions: int | None = key(None, "Context that an export states; unset: seq_len", above=0)
    rope: RopeConfig = field(default_factory=RopeConfig)
    sliding_window: int | None = key(None, "Attention window in tokens; unset: none", minimum=1)
    sliding_layers: list[int] | None = key(
        None, "Layers with the window, from 0; unset: the family's", minimum=0
    )
    attention_bias: bool = key(False, "Biases on attention's four projections")
    mlp_bias: bool = key(False, "Biases on the feed-forward network's projections")
    moe: MoeConfig = field(default_factory=MoeConfig)
    freeze: list[str] = key([], "Parameters that do not train, by name or wildcard")
    lora: LoraConfig = field(default_factory=LoraConfig)
    quantize: str | None = key(None, "Keep the layers' frozen matrices in 4 bits", choices=("nf4",))
    head: str | None = key(
        None, "What the head gives; unset: what the objective needs", choices=("tokens", "score")
    )
    attention: str | None = key(None, "A plug-in part that replaces attention")
    mlp: str | None = key(None, "A plug-in part that replaces the feed-forward network")
    options: dict[str, Any] = key({}, "Settings of the family or a part: model.options.NAME=VALUE")


@dataclass
class ObjectiveConfig(Group):
    kind: str = key(
        "auto",
        "auto: dpo for pairs, distill with a teacher, else lm",
        choices=("auto", "lm", "dpo", "reward", "distill"),
        extensible=True,
    )
    loss: str = key(
        "sigmoid",
        "dpo: the loss of a pair",
        choices=("sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "apo_zero", "simpo", "orpo"),
    )
    beta: float = key(0.1, "dpo: the scale of the rewards; for simpo, 2 by default", above=0)
    label_smoothing: float = key(0.0, "robust: the share of flipped pairs", minimum=0, below=0.5)
    margin: float | None = key(None, "simpo: the rewards' target margin; unset: 0.5", minimum=0)
    center_weight: float = key(0.0, "reward: weight of a pair's squared sum of scores", minimum=0)
    teacher: str | None = key(None, "distill: the teacher, as model.init_from takes it")
    temperature: float = key(1.0, "distill: divides both models' logits in the KL", above=0)
    teacher_weight: float = key(
        0.5, "distill: the KL's share; the next-token loss has the rest", minimum=0, maximum=1
    )
    options: dict[str, Any] = key({}, "Settings of a plug-in's: objective.options.NAME=VALUE")


@dataclass
class FsdpConfig(Group):
    modules: list[str] = key([], "shard=full: units by name or wildcard; unset: each block")
    min_params: int | None = key(None, "shard=full: modules this large are units", minimum=1)


@dataclass
class ParallelConfig(Group):
    pp: int = key(1, "Pipeline ranks", minimum=1)
    dp: int | None = key(None, "Data-parallel copies; unset: fill the ranks or GPUs", minimum=1)
    tp: int = key(1, "Tensor-parallel ranks", minimum=1)
    cp: int = key(1, "Context-parallel ranks, which split a micro-batch's tokens", minimum=1)
    ep: int = key(1, "Expert-parallel ranks, among a stage's dp × cp × tp", minimum=1)
    layout: Any = key("even", "A layout string, a list of stages, even or auto")
    virtual_stages: int | None = key(
        None, "Stages per rank for even and auto layouts", minimum=1, maximum=4096
    )
    schedule: str = key(
        "1f1b",
        "The pipeline schedule",
        choices=("1f1b", "gpipe", "zero_bubble", "zbv", "dualpipev", "auto"),
        extensible=True,
    )
    search: list[str] = key(
        [],
        "What the planner chooses; parallel=auto: all that is not typed",
        choices=(
            *("pp", "dp", "cp", "tp", "ep", "sequence_parallel", "shard", "recompute"),
            *("micro_batch_size", "schedule", "layout", "virtual_stages"),
        ),
    )
    overlap_p2p: bool = key(True, "Compute while pipeline transfers are under way")
    sequence_parallel: bool = key(False, "With tp > 1, split norms and transfers by token")
    tp_chunks: int | None = key(
        None, "Pieces in which tp's collectives overlap products; unset: by the tokens", minimum=1
    )
    shard: str | None = key(
        None,
        "State that dp and cp ranks shard; unset: optimizer",
        choices=("none", "optimizer", "full"),
    )
    fsdp: FsdpConfig = field(default_factory=FsdpConfig)
    recompute: str = key(
        "none", "Activations to compute again in backward", choices=("none", "selective", "full")
    )
    offload: bool = key(False, "Keep saved activations in host memory")
    share_gpus: bool = key(False, "Let ranks share GPUs: good for checking, not for speed")
    memory_limit_gib: float | None = key(None, "Memory of a rank; unset: the device's", above=0)
    device_tflops: float | None = key(None, "A device's peak TFLOP/s, for plans and MFU", above=0)
    matmul_tflops: float | None = key(None, "A rank's measured TFLOP/s, for plans", above=0)
    link_gbps: float | None = key(None, "Gbit/s between pipeline ranks, for plans", above=0)
    dp_gbps: float | None = key(None, "Gbit/s of a rank in its dp group, for plans", above=0)
    tp_gbps: float | None = key(None, "Gbit/s of a rank in its tp group, for plans", above=0)
    cp_gbps: float | None = key(None, "Gbit/s of a rank in its cp group, for plans", above=0)
    ep_gbps: float | None = key(None, "Gbit/s of a rank in its ep group, for plans", above=0)
    ep_imbalance: float = key(1.2, "The busiest ep rank's load over the mean, for plans", minimum=1)
    scored_share: float | None = key(
        None, "Share of tokens that carry a loss, for plans; unset: the data's", above=0, maximum=1
    )
    timeout_s: float = key(
        600.0, "Seconds of waiting after which a hung job ends", above=0, below=10**11
    )

    @property
    def ranks_per_copy(self) -> int:
        """The number of ranks in one data-parallel copy of the model."""
        return self.pp * self.cp * self.tp


@dataclass
class ClusterConfig(Group):
    gpu: str | None = key(None, "GPU model, such as A100-80; unset: this machine's, or H100")
    gpus: int | None = key(None, "Total number of GPUs", minimum=1, maximum=MOST_RANKS)
    gpus_per_node: int | None = key(None, "GPUs per node; unset: the usual number", minimum=1)
    network_gbps: float | None = key(None, "Gbit/s between nodes, for each GPU", above=0)
    price_per_gpu_hour: float | None = key(None, "Price of a GPU hour, for plans", minimum=0)


@dataclass
class TrainConfig(Group):
    steps: int = key(100, "Total optimizer steps", minimum=1)
    epochs: float | None = key(None, "In place of steps: passes over the data", above=0)
    tokens: float | None = key(None, "In place of steps: total tokens, such as 2e9", above=0)
    exit_at_step: int | None = key(None, "Save and stop after this step", minimum=1)
    exit_after_minutes: float | None = key(None, "Save and stop after this wall time", above=0)
    seq_len: int = key(64, "Tokens per sample", minimum=1, maximum=2**24)
    micro_batch_size: int = key(4, "Samples per micro-batch", minimum=1)
    global_batch_size: int = key(32, "Samples per step, over all dp ranks", minimum=1)
    seed: int = key(1234, "Seeds weights and sample order", minimum=0)
    precision: str = key(
        "auto", "auto is bf16 on GPUs, else fp32", choices=("auto", "fp32", "bf16", "fp8")
    )
    device: str = key("auto", "cpu, cuda, npu, xpu, ...; auto: cuda if each rank gets a GPU")
    compile: str = key(
        "auto",
        "Compile the norm, RoPE, SwiGLU, routing and loss kernels; auto: on CUDA GPUs",
        choices=("auto", "true", "false"),
    )
    deterministic: bool = key(False, "On GPUs, use only kernels that repeat bit for bit")
    eval_every: int = key(100, "Steps between validations; 0: never", minimum=0)
    eval_tokens: float = key(1e7, "The most tokens that a validation reads; 0: all", minimum=0)
    trace_step: int | None = key(None, "Write this step's Perfetto trace", minimum=1)

    def __post_init__(self) -> None:
        self.compile = str(self.compile).lower()  # YAML's true arrives as True


@dataclass
class OptimConfig(Group):
    kind: str = key("adamw", "The optimizer", choices=("adamw", "muon"), extensible=True)
    lr: float = key(3e-3, "Peak learning rate", minimum=0)
    min_lr: float | None = key(None, "Final learning rate; unset: lr / 10", minimum=0)
    warmup_steps: int | None = key(None, "Steps of linear warm-up; unset: steps / 10", minimum=0)
    decay_style: str = key(
        "cosine",
        "Decay after warm-up",
        choices=("cosine", "linear", "constant", "inverse-square-root", "wsd"),
    )
    decay_steps: int | None = key(
        None, "Length of the decay; unset: to the end, or wsd's last tenth", minimum=1
    )
    wsd_shape: str = key(
        "linear", "Shape of wsd's decay", choices=("linear", "cosine", "exponential", "minus_sqrt")
    )
    weight_decay: float = key(0.1, "Weight decay; norms and biases have none", minimum=0)
    no_decay: list[str] = key([], "Matrices without weight decay, by name or wildcard")
    z_loss: float = key(
        0.0, "Weight of the logits' squared log-sum-exp in the objective", minimum=0
    )
    betas: list[float] = key([0.9, 0.95], "Adam's two decay rates", minimum=0, below=1)
    momentum: float = key(0.95, "Muon's momentum", minimum=0, below=1)
    eps: float = key(1e-8, "Adam's epsilon", above=0)
    clip_norm: float = key(1.0, "Limit of the global gradient norm; 0: none", minimum=0)
    max_skipped_steps: int = key(3, "Non-finite steps in a row that end the run", minimum=1)


@dataclass
class DataConfig(Group):
    sources: list[Any] = key([], "Paths or {path, weight}; []: Python's reference text")
    validation: list[str] = key([], "Paths to validate on; unset: held out of the sources")
    validation_fraction: float = key(0.05, "Share of each source held out", minimum=0, below=1)
    tokenizer: str | None = key(
        None, "bytes, a Hugging Face name, a folder or a tokenizer.json; unset: the model's"
    )
    text_key: str = key("auto", "A record's text; auto: its conversation, or else the key text")
    chat_template: str | None = key(
        None, "A Jinja file, or pipeloom:chatml.jinja; unset: the tokenizer's"
    )
    cache_dir: str | None = key(None, "Where raw files are prepared; unset: ~/.cache/pipeloom")
    mask_documents: bool = key(False, "Keep attention and losses inside each packed document")
    add_bos: str = key(
        "auto",
        "Start each document with BOS; auto: if the tokenizer starts a text so",
        choices=("auto", "true", "false"),
    )

    def __post_init__(self) -> None:
        self.add_bos = str(self.add_bos).lower()  # YAML's true arrives as True


@dataclass
class CheckpointConfig(Group):
    every: int = key(0, "Steps between saves; 0: only by the clock and at the end", minimum=0)
    every_minutes: float = key(30.0, "The longest time between saves; 0: no limit", minimum=0)
    keep: int = key(3, "Newest checkpoints to keep; 0: all", minimum=0)
    keep_every: int = key(0, "Multiples of this step are saved and never pruned", minimum=0)
    keep_best: bool = key(True, "Never prune the checkpoint with the best validation loss")
    async_save: bool = key(True, "Write in the background, from a snapshot")
    load: str | None = key(None, "A step's or run's folder to start a new run from")
    weights_only: bool = key(False, "Take only the weights from checkpoint.load")


@dataclass
class WandbConfig(Group):
    mode: str = key(
        "auto", "auto: online if logged in", choices=("auto", "online", "offline", "disabled")
    )
    project: str = key("pipeloom", "W&B project")
    entity: str | None = key(None, "W&B user or team")
    name: str | None = key(None, "Name of the run; unset: its folder's")
    group: str | None = key(None, "Group of runs; unset: one for each multirun")
    tags: list[str] = key([], "Tags of the run")


@dataclass
class LaunchConfig(Group):
    nnodes: int = key(1, "Machines in the job", minimum=1)
    node_rank: int = key(0, "This machine's number, from 0", minimum=0)
    rendezvous: str | None = key(None, "host:port of node 0, where the ranks meet")
    max_restarts: int = key(0, "Times to start again after a rank fails", minimum=0)
    join_timeout_s: float = key(
        300.0, "How long to wait for all ranks to join", above=0, below=9 * 10**9
    )


@dataclass
class RunConfig(Group):
    dir: str | None = key(None, "The run's folder, resumed if it has a checkpoint; unset: new")


@dataclass
class Config(Group):
    model: ModelConfig = field(default_factory=ModelConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    data: DataConfig = field(default_factory=DataConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    run: RunConfig = field(default_factory=RunConfig)
    plugins: list[str] = key([], "Python files or modules that add parts, families and more")

    set_by = MappingProxyType[str, SetBy]({})  # not a key

    def source(self, key: str) -> SetBy:
        return self.set_by.get(key, SetBy.SCHEMA)

    def states(self, key: str) -> bool:
        """Whether the user or the run gave the key, even if with its default value."""
        return self.source(key) >= SetBy.RUN

    @property
    def typed(self) -> set[str]:
        return {key for key, source in self.set_by.items() if source == SetBy.COMMAND}

    def merged(self, values: dict[str, Any], source: SetBy) -> "Config":
        """A copy with those of `values` that overrule what is there."""
        taken = {key: value for key, value in values.items() if self.source(key) < source}
        return with_keys(self, taken).attributed(dict.fromkeys(taken, source))

    def attributed(self, sources: dict[str, SetBy]) -> "Config":
        """A copy with the same values, in which these keys have these sources."""
        copy = with_keys(self, {})
        vars(copy)["set_by"] = self.set_by | sources
        return copy
