"""Finds the control tokens that the data uses and the loaded weights never learnt.

Tokens that pretraining never saw all get the same updates, so their rows end up nearly equal. No
hidden state then picks one of them, such as the end of a turn, and an adapter cannot change that.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from checkpoint.huggingface.weights import PretrainedWeights, run_before_fork
from checkpoint.manifest import read_manifest_only
from checkpoint.shards import ShardReader
from conf.schema import Config
from data.corpus import Corpus
from data.tokenizing.tokenizer import HuggingFaceTokenizer, Tokenizer, load_tokenizer
from model.parameters import EMBEDDING, HEAD
from model.pieces import Piece, empty_row_blocks
from training.job.data import job_tokenizer, published_tokenizer
from training.job.origin import Origin

_SEARCHED_TOKENS = 1 << 24  # of the data, from the start of each source
# Two rows are alike if they are this close, as a share of the median row's length. <|im_end|> is
# 0.015 from its nearest row in SmolLM2-135M, and 0.14 in the instruction-tuned model.
_ALIKE = 0.07

Read = Callable[[list[Piece]], None]


def unlearnt_tokens(config: Config, origin: Origin, corpus: Corpus) -> set[int]:
    """Among the loaded rows: tokens that the origin's tokenizer lacks, or that look untrained."""
    model, tokenizer = origin.architecture, job_tokenizer(config, origin)
    assert model
    added = tokenizer.added_tokens() if isinstance(tokenizer, HuggingFaceTokenizer) else {}
    texts = {tokenizer.vocabulary[text]: text for text in added}
    used = _used_in(corpus, [number for number in texts if number < model.vocab_size])
    if not used:
        return set()
    found = set()
    if config.data.tokenizer and (own := _own_tokenizer(origin)):
        found = {number for number in used if own.vocabulary.get(texts[number]) != number}
    read = _reader(origin)
    for name in (
        [EMBEDDING] if model.tie_embeddings or config.model.head == "score" else [EMBEDDING, HEAD]
    ):
        shape = model.vocab_size, model.hidden_size
        found |= run_before_fork(partial(_like_another_row, read, name, *shape, used))
    return found


def _own_tokenizer(origin: Origin) -> Tokenizer | None:
    if origin.kind == "pretrained":
        return published_tokenizer(origin.source)
    return load_tokenizer(origin.tokenizer)


def _used_in(corpus: Corpus, tokens: list[int]) -> list[int]:
    used: set[int] = set()
    for part in corpus.training if tokens else ():
        ids = part.first_tokens(_SEARCHED_TOKENS // len(corpus.training))
        used.update(np.unique(ids[np.isin(ids, tokens)]).tolist())
    return sorted(used)


def _reader(origin: Origin) -> Read:
    assert origin.folder and origin.architecture
    if origin.kind == "pretrained":
        return PretrainedWeights(origin.folder, origin.architecture.catalog).fill
    reader = ShardReader(read_manifest_only(origin.folder))
    return lambda pieces: reader.fill({"weight": pieces})


def _like_another_row(read: Read, name: str, rows: int, width: int, tokens: list[int]) -> set[int]:
    own = torch.empty(len(tokens), width)
    read([Piece(name, (token, 0), row[None]) for token, row in zip(tokens, own, strict=True)])
    nearest, lengths = torch.full((len(tokens), 2), torch.inf), []
    for piece in empty_row_blocks(name, (rows, width)):
        read([piece])
        block = piece.tensor
        lengths.append(block.norm(dim=1))
        nearest = torch.cat([nearest, torch.cdist(own, block)], 1).topk(2, largest=False).values
    alike = nearest[:, 1] <= _ALIKE * torch.cat(lengths).median()  # the nearest is the row itself
    return set(torch.tensor(tokens)[alike].tolist())
