"""`--help`, and the errors that lead from a key or flag that does not exist to one that does."""

import argparse
import json
from difflib import get_close_matches
from importlib.resources import files
from typing import NoReturn

from conf.schema import Config
from conf.values import walk
from pipeloom.settings.quoting import KEY_TYPES
from support.errors import UserError
from support.text import shown

GROUPS = ("experiment", "model", "optim", "parallel")

_RESUME = """\
usage: pipeloom resume RUN [KEY=VALUE]... [OPTION]...

{summary}. For example:
  pipeloom resume outputs/demo parallel.pp=2 train.steps=200

RUN is a run's folder or one of its checkpoints. With run.dir=NEW it is branched, and left as it is.

Options
  --config-dir DIR    Also look in DIR, for example for DIR/experiment/mine.yaml
  --cfg job           Print the settings that the job will use, and stop

`pipeloom train --help` lists the keys."""

_USAGE = """\
usage: pipeloom {command} {run}[+experiment=NAME] [GROUP=NAME]... [KEY=VALUE]... [OPTION]...

{summary}. For example:
{example}  pipeloom {command} +experiment=llama_pp4 parallel.pp=2 parallel.layout='Et*4|t*4L'

Options
{options}  --config-dir DIR    Also look in DIR, for example for DIR/experiment/mine.yaml
  --config-name NAME  Start from DIR/NAME.yaml, such as a run's config.yaml
  --config-path DIR   The same as --config-dir DIR --config-name config
  --cfg job           Print the settings that the job will use, and stop

Groups
{groups}

Keys, with the defaults of a small fresh model; other jobs have their own (--KEY=VALUE works too)
{keys}"""

_OWN_OPTIONS = {
    "train": "  -m, --multirun      One run for each combination, as in optim.lr=1e-3,3e-3\n",
    "eval": "  --step best|N       That checkpoint of the run, and not its newest\n",
    "generate": "  --prompt TEXT       One of the prompts; it goes through the chat template\n"
    "  --max-tokens N      The longest reply (default: 128)\n"
    "  --temperature T     0, the default, takes the likeliest token\n"
    "  --seed N            Of the sampling (default: 0)\n"
    "  --step best|N       That checkpoint of the run, and not its newest\n",
    "preview": "  --rows N            How many rows to show (default: 3)\n",
    "plan": "  --json              Print the plan as JSON\n"
    "  --timeline FILE     Draw the schedule as an SVG\n"
    "  --sbatch FILE       Write a Slurm script that runs this plan\n",
}


def usage(command: str, summary: str) -> str:
    if command == "resume":
        return _RESUME.format(summary=summary)
    of_a_run = f"  pipeloom {command} outputs/demo   (a run or its checkpoint, with its settings)\n"
    takes_a_run = command in ("eval", "generate")
    groups = [f"  {group:<12}{', '.join(group_options(group))}" for group in GROUPS]
    keys = []
    for key, default, field in walk(Config()):
        value = default if isinstance(default, str) else json.dumps(default, separators=(",", ":"))
        about = field.metadata["about"]
        if choices := field.metadata.get("choices"):
            about += f" ({' | '.join(choices)})"
        keys.append(f"  {f'{key}={value}':<37}{about}")
    return _USAGE.format(
        command=command,
        run="[RUN] " if takes_a_run else "",
        example=of_a_run if takes_a_run else "",
        summary=summary,
        options=_OWN_OPTIONS.get(command, ""),
        groups="\n".join(groups),
        keys="\n".join(keys),
    )


def group_options(group: str) -> list[str]:
    names = (path.name for path in (files("conf") / group).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{shown(message)}\nSee `{self.prog} --help`.")


_CLOSE = 0.8  # one wrong letter in five


def unknown_key(key: str) -> UserError:
    close = _close_keys(key)
    hint = f"Did you mean {' or '.join(close)}? " if close else ""
    return UserError(f"{shown(key)} is not a config key\n{hint}--help lists all keys.")


def unknown_flag(word: str, options: list[str]) -> UserError:
    flag = word.partition("=")[0]
    name = flag.lstrip("-").replace("-", "_")
    if (megatron := flag.replace("_", "-")) in MEGATRON_FLAGS:
        setting = MEGATRON_FLAGS[megatron]
        way_out = f"Write {_with_value(setting)}" if setting else "Leave it out: it is not needed"
        unit = f", {_UNITS[megatron]}" if megatron in _UNITS else ""
        return UserError(f"{flag} is a flag of Megatron-LM\n{way_out}{unit}.")
    if name in KEY_TYPES or name in GROUPS:
        return UserError(f"{flag} needs its value after a '='\nWrite {name}=VALUE.")
    close = get_close_matches(flag, options, 1, _CLOSE) or [*map(_with_value, _close_keys(name))]
    hint = f"Did you mean {' or '.join(close)}? " if close else ""
    return UserError(
        f"unrecognized arguments: {shown(flag)}\n{hint}--help lists all options and keys."
    )


def _with_value(setting: str) -> str:
    return setting if "=" in setting else f"{setting}=VALUE"


def _close_keys(key: str) -> list[str]:
    """Compare only the last name: a long common section would make any two keys look close."""
    section, _, name = key.lower().replace("-", "_").rpartition(".")
    names = {known: known.rpartition(".")[2] for known in [*KEY_TYPES, *GROUPS]}
    if same := [known for known in names if names[known] == name]:
        return same
    if setting := MEGATRON_FLAGS.get(f"--{name.replace('_', '-')}"):
        return [setting]
    beside = {known: names[known] for known in names if known.rpartition(".")[0] == section}
    longer = [known for known in beside if f"_{name}_" in f"_{names[known]}_"]
    return _misspelt(name, beside) or longer or _misspelt(name, names)


def _misspelt(name: str, names: dict[str, str]) -> list[str]:
    close = get_close_matches(name, names.values(), 1, _CLOSE)
    return [known for known in names if names[known] in close]


# What to write for a flag of Megatron-LM: a key, a whole override, or None if nothing is needed.
MEGATRON_FLAGS: dict[str, str | None] = {
    "--pipeline-model-parallel-size": "parallel.pp",
    "--tensor-model-parallel-size": "parallel.tp",
    "--context-parallel-size": "parallel.cp",
    "--pipeline-model-parallel-layout": "parallel.layout",
    "--num-virtual-stages-per-pipeline-rank": "parallel.virtual_stages",
    "--decoder-first-pipeline-num-layers": "parallel.layout=auto",
    "--decoder-last-pipeline-num-layers": "parallel.layout=auto",
    "--no-overlap-p2p-communication": "parallel.overlap_p2p=false",
    "--sequence-parallel": "parallel.sequence_parallel=true",
    "--tp-comm-overlap": None,
    "--use-distributed-optimizer": "parallel.shard=optimizer",
    "--use-torch-fsdp2": "parallel.shard=full",
    "--overlap-grad-reduce": None,
    "--overlap-param-gather": None,
    "--make-vocab-size-divisible-by": None,
    "--recompute-granularity": "parallel.recompute",
    "--distributed-timeout-minutes": "parallel.timeout_s",
    "--num-layers": "model.num_layers",
    "--hidden-size": "model.hidden_size",
    "--ffn-hidden-size": "model.ffn_size",
    "--num-attention-heads": "model.num_heads",
    "--num-query-groups": "model.num_kv_heads",
    "--kv-channels": "model.head_dim",
    "--mtp-num-layers": "model.mtp_layers",
    "--mtp-loss-scaling-factor": "model.mtp_loss_weight",
    "--expert-model-parallel-size": "parallel.ep",
    "--num-experts": "model.moe.experts",
    "--moe-router-topk": "model.moe.top_k",
    "--moe-ffn-hidden-size": "model.moe.ffn_size",
    "--moe-shared-expert-intermediate-size": "model.moe.shared_ffn_size",
    "--moe-layer-freq": "model.moe.dense_layers",
    "--moe-router-score-function": "model.moe.scoring",
    "--moe-router-topk-scaling-factor": "model.moe.scale",
    "--moe-router-num-groups": "model.moe.groups",
    "--moe-router-group-topk": "model.moe.top_groups",
    "--moe-aux-loss-coeff": "model.moe.balance_weight",
    "--moe-z-loss-coeff": "model.moe.z_weight",
    "--moe-router-bias-update-rate": "model.moe.bias_rate",
    "--moe-grouped-gemm": None,
    "--moe-shared-expert-overlap": None,
    "--overlap-moe-expert-parallel-comm": "parallel.schedule=dualpipev",
    "--multi-latent-attention": "model.family=deepseek_v3",
    "--untie-embeddings-and-output-weights": "model.tie_embeddings=false",
    "--rotary-base": "model.rope.theta",
    "--norm-epsilon": "model.norm_eps",
    "--init-method-std": "model.init_std",
    "--swiglu": None,
    "--normalization": None,
    "--disable-bias-linear": None,
    "--seq-length": "train.seq_len",
    "--micro-batch-size": "train.micro_batch_size",
    "--global-batch-size": "train.global_batch_size",
    "--train-iters": "train.steps",
    "--eval-interval": "train.eval_every",
    "--seed": "train.seed",
    "--train-samples": "train.tokens",
    "--eval-iters": "train.eval_tokens",
    "--exit-interval": "train.exit_at_step",
    "--exit-duration-in-mins": "train.exit_after_minutes",
    "--exit-signal-handler": None,
    "--bf16": "train.precision=bf16",
    "--fp8-format": "train.precision=fp8",
    "--deterministic-mode": "train.deterministic=true",
    "--lr": "optim.lr",
    "--min-lr": "optim.min_lr",
    "--lr-warmup-iters": "optim.warmup_steps",
    "--lr-decay-style": "optim.decay_style",
    "--lr-decay-iters": "optim.decay_steps",
    "--lr-wsd-decay-iters": "optim.decay_steps",
    "--lr-wsd-decay-style": "optim.wsd_shape",
    "--optimizer": "optim.kind",
    "--muon-momentum": "optim.momentum",
    "--weight-decay": "optim.weight_decay",
    "--clip-grad": "optim.clip_norm",
    "--adam-beta1": "optim.betas",
    "--adam-beta2": "optim.betas",
    "--adam-eps": "optim.eps",
    "--data-path": "data.sources",
    "--valid-data-path": "data.validation",
    "--split": "data.validation_fraction",
    "--tokenizer-model": "data.tokenizer",
    "--data-cache-path": "data.cache_dir",
    "--reset-attention-mask": "data.mask_documents=true",
    "--reset-position-ids": "data.mask_documents=true",
    "--eod-mask-loss": "data.mask_documents=true",
    "--save": "run.dir",
    "--load": "run.dir",
    "--save-interval": "checkpoint.every",
    "--async-save": "checkpoint.async_save",
    "--save-retain-interval": "checkpoint.keep_every",
    "--pretrained-checkpoint": "checkpoint.load",
    "--finetune": "checkpoint.weights_only=true",
    "--wandb-project": "wandb.project",
    "--wandb-exp-name": "wandb.name",
}

# Where the flag's own number would quietly mean something else.
_UNITS = {
    "--distributed-timeout-minutes": "in seconds",
    "--train-samples": "in tokens",
    "--eval-iters": "in tokens",
    "--lr-decay-iters": "less the steps of warm-up",
}
