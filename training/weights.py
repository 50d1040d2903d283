"""Gives a rank its first weights, from wherever the job's origin says."""

from checkpoint.agreement import Gather, together
from checkpoint.huggingface.weights import import_weights
from checkpoint.load import load
from model.init import initialize
from model.pieces import Piece
from parallel.engine import Engine
from training.job.resolve import Job
from training.launch.rank import Rank


def build_engine(job: Job, rank: Rank) -> Engine:
    plan, weight = job.plan, job.config.model.mtp_loss_weight
    # A link that cannot be opened is a hang like any other; loading may take any time.
    rank.activity.restart("wait", "its links to the other ranks to open")
    engine = Engine(job.setup, plan.layout, plan.program, rank.device, weight, rank.activity)
    rank.groups.extend(engine.mesh.groups)
    rank.activity.restart("storage", "loading weights")
    return engine


def fill_weights(job: Job, pieces: list[Piece], gather: Gather) -> None:
    folder, config = job.origin.folder, job.config
    if folder and job.origin.kind != "pretrained":
        load(folder, {"weight": pieces}, gather)
        return
    if folder:
        family = job.plugins.catalog.family(job.setup.architecture)
        together(gather, lambda: import_weights(folder, pieces, family))
        pieces = [piece for piece in pieces if piece.name.startswith("mtp.")]
    initialize(pieces, job.setup.architecture, config.train.seed, config.model.init_std)
