"""Pipeloom's real trainer as a contender, and the workload that it hands to its peers."""

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from benchmarks.peers.loop import Workload
from conf.schema import RopeConfig
from data.stream import TrainingStream
from model.assembled import model_parameters
from model.init import initialize
from model.pieces import Piece
from parallel.activity import ActivityLog
from parallel.device import claim_device, peak_memory_bytes
from parallel.mesh import HostGroup
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from training.job.resolve import resolve_job
from training.launch.rank import Rank
from training.launch.signals import StopRequest
from training.rates import Rates
from training.trainer import Trainer

LLAMA_3_8B_LAYER = [
    *("model.hidden_size=4096", "model.num_heads=32", "model.num_kv_heads=8"),
    *("model.ffn_size=14336", "train.seq_len=8192", "train.micro_batch_size=1"),
]


def make_job(overrides, folder, experiment="bench_cpu"):
    """The reference workload with these changes."""
    one_copy = [] if "parallel=auto" in overrides else ["parallel.dp=1"]
    arguments = [f"+experiment={experiment}", *one_copy, f"run.dir={folder}/run", *overrides]
    return resolve_job(load_config(arguments, "train"))


class Unfilled(Trainer):
    """For the null runtime, where weights have no values and drawing them would only take time."""

    def _restore(self):
        return None


class Pipeloom:
    def __init__(self, device, job, onednn=True, trainer=Trainer):
        torch.backends.mkldnn.enabled = onednn
        size, deterministic = job.setup.world_size, job.config.train.deterministic
        device = claim_device(device.type, device.index or 0, size, deterministic)
        rank = Rank(dist.get_rank(), device, HostGroup(), ActivityLog(device), StopRequest())
        self.trainer = trainer(job, rank)

    def step(self):
        metrics = self.trainer.step()
        return metrics["loss"], metrics["grad_norm"]


def peak_resident_bytes(contender):
    return peak_memory_bytes(torch.device("cpu"))


def first_weights(job, device):
    shape = job.setup.architecture
    specs = model_parameters(shape)
    tensors = {name: torch.empty(spec.shape, device=device) for name, spec in specs.items()}
    pieces = [Piece(name, (0,) * tensor.dim(), tensor) for name, tensor in tensors.items()]
    initialize(pieces, shape, job.config.train.seed, job.config.model.init_std)
    return tensors


def share_workload(job, folder, weights=True, family="llama", dp=1):
    """Write down the job's first weights, its samples and its learning rates."""
    _check_plain(job.setup, family, dp)
    config, train = job.config, job.config.train
    tensors = first_weights(job, "cpu") if weights else {}

    steps = range(1, train.steps + 1)
    stream = TrainingStream(job.corpus, train.seq_len, train.global_batch_size, train.seed, 0, 1)
    tensors["tokens"] = torch.from_numpy(np.stack([stream.next().tokens for _ in steps]))
    stream.close()
    rates = map(Rates(config.optim, train.steps).at, steps)
    tensors["learning_rates"] = torch.tensor(list(rates), dtype=torch.float64)

    save_file(tensors, file := f"{folder}/workload.safetensors")
    return Workload(job.setup, config.optim, file, job.balance.balance_weight)


def _check_plain(setup, family, dp):
    shape = setup.architecture
    extras = [shape.mtp_layers, shape.tie_embeddings, setup.mask_documents]
    plain = shape.family == family and shape.rope == RopeConfig(theta=shape.rope.theta)
    if any(extras) or not plain or setup.pp * dp != setup.world_size:
        raise UserError(
            f"the peers train a plain, untied {family} on {dp} pipeline(s)\n"
            "Change only sizes, parallel.pp and Pipeloom's own speed settings."
        )
