"""Where a rank stands in its job, and whether torchrun or srun put it there."""

import os
import re
from dataclasses import dataclass

from conf.errors import UserError
from conf.schema import LaunchConfig


@dataclass(frozen=True)
class Placement:
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    launcher: str  # pipeloom, torchrun or srun
    address: tuple[str, int] | None  # of the rendezvous; one node of our own needs none
    hosted: bool = False  # torchrun listens at that address already

    @property
    def one_node(self) -> bool:
        return self.local_size == self.world_size

    @property
    def node(self) -> range:
        first = self.rank - self.local_rank
        return range(first, first + self.local_size)


def outer_placement(launch: LaunchConfig) -> Placement | None:
    """None if this process has to start the ranks itself."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, size = _number("RANK"), _number("WORLD_SIZE")
        local_rank = _number("LOCAL_RANK") if "LOCAL_RANK" in os.environ else 0
        local_size = _number("LOCAL_WORLD_SIZE") if "LOCAL_WORLD_SIZE" in os.environ else 1
        hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and not launch.rendezvous
        return Placement(rank, size, local_rank, local_size, "torchrun", _address(launch), hosted)
    # sbatch sets SLURM_PROCID too; only srun makes a step.
    if launch.nnodes == 1 and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        rank, size = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS")
        local_size = _slurm_tasks_on(_number("SLURM_NODEID"))
        return Placement(rank, size, _number("SLURM_LOCALID"), local_size, "srun", _address(launch))
    return None


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise UserError(
            f"the rendezvous {text!r} is not host:port\n"
            "Set launch.rendezvous to node 0's name and a free port, such as node0:29500."
        )
    return host.strip("[]"), int(port)


def _address(launch: LaunchConfig) -> tuple[str, int]:
    if launch.rendezvous:
        return parse_address(launch.rendezvous)
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if "SLURM_STEP_NODELIST" in os.environ:
        host = host or _first_host(os.environ["SLURM_STEP_NODELIST"])
        port = port or str(20000 + (_number("SLURM_JOB_ID") * 8 + _number("SLURM_STEP_ID")) % 10000)
    return parse_address(f"{host or ''}:{port or ''}")


def _first_host(nodes: str) -> str:
    """gpu[07-09,12],cpu3 gives gpu07."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _slurm_tasks_on(node: int) -> int:
    """Slurm writes 8, 8, 8, 4 as 8(x3),4."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))][node]


def _number(name: str) -> int:
    if not (text := os.environ.get(name, "")).isdecimal():
        raise UserError(
            f"the environment's {name} is {text!r}, not a number\n"
            "Start through torchrun or srun, or unset their variables."
        )
    return int(text)
