"""What plug-ins import. docs/extending.md explains it, and examples/ has one of each kind."""

from model.architecture import Architecture
from model.blocks.attention import Attention, Rotary
from model.blocks.costs import Effort, Footprint, Load, Workload, elementwise
from model.blocks.decoder import DecoderLayer
from model.blocks.mlp import GatedMlp
from model.blocks.norm import Norm
from model.blocks.part import Narrowest, Part
from model.blocks.projection import Projection
from model.blocks.sublayer import Sublayer
from model.blocks.vocabulary import Logits, Lookup, Output
from model.families.family import Family
from model.families.llama import Llama
from model.families.settings import Settings, Unsupported
from model.objectives.objective import TokenObjective
from model.objectives.pairs import PairObjective, Replies
from model.parameters import ParameterSpec, Spread
from parallel.optimizers.optimizer import Optimizer
from parallel.schedule import Action, Op, Schedule
from parallel.schedule.orders import folded_ranks, looped_ranks
from support.errors import UserError
from training.job.plugins import Plugin, StopRun

__all__ = [
    "Action",
    "Architecture",
    "Attention",
    "DecoderLayer",
    "Effort",
    "Family",
    "Footprint",
    "GatedMlp",
    "Llama",
    "Load",
    "Logits",
    "Lookup",
    "Narrowest",
    "Norm",
    "Op",
    "Optimizer",
    "Output",
    "PairObjective",
    "ParameterSpec",
    "Part",
    "Plugin",
    "Projection",
    "Replies",
    "Rotary",
    "Schedule",
    "Settings",
    "Spread",
    "StopRun",
    "Sublayer",
    "TokenObjective",
    "Unsupported",
    "UserError",
    "Workload",
    "elementwise",
    "folded_ranks",
    "looped_ranks",
]  # fmt: skip
