"""The collectives of tensor and sequence parallelism.

Each moves the tokens in chunks, so that a product can work on one chunk while another travels.
With sequence parallelism a rank owns its part of every chunk, so no rows need reordering.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from model.ops.groups import Gathering, RowWise, TensorGroup
from parallel.mesh import all_gather, reduce_scatter


class TensorParallelGroup(TensorGroup):
    def __init__(self, group: dist.ProcessGroup, sequence_parallel: bool, chunks: int = 1) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.sequence_parallel, self._most_chunks = sequence_parallel, chunks

    def own(self, values: Tensor) -> Tensor:
        if not self.sequence_parallel or self._most_chunks == 1:
            return super().own(values)
        return torch.cat([chunk.chunk(self.size)[self.rank] for chunk in self.chunks(values)])

    def chunks(self, whole: Tensor) -> Sequence[Tensor]:
        """Views of a tensor with all tokens. With sequence parallelism, each divides evenly."""
        if not self.sequence_parallel:
            return self.parts(whole)
        by_ranks = whole.unflatten(0, (-1, self.size))
        return [part.flatten(0, 1) for part in self.parts(by_ranks)]

    def parts(self, own: Tensor) -> Sequence[Tensor]:
        """Of the tokens that this rank holds between blocks, those in each chunk."""
        return own.tensor_split(min(self._most_chunks, len(own)))

    def gather(self, rows: Tensor) -> Tensor:
        return self.gathering(rows).wait()

    def gathering(self, rows: Tensor) -> Gathering:
        return _AllGathering(rows, self) if self.sequence_parallel else Gathering(rows)

    def gather_for(self, product: RowWise, rows: Tensor, width: int) -> tuple[Tensor, Tensor]:
        if not self.sequence_parallel or self._most_chunks == 1:
            return super().gather_for(product, rows, width)
        gathering = _AllGathering(rows, self)
        gathering.start()
        whole, output = gathering.rows, rows.new_empty(len(gathering.rows), width)
        each = zip(gathering.works, self.chunks(whole), self.chunks(output), strict=True)
        for arrival, x, out in each:
            arrival.wait()
            product(x, out)
        return whole, output

    def start_reduce(self, partial: Tensor) -> Callable[[], Tensor]:
        return self._start_sum(partial, lambda number, chunk: None)

    def start_reduce_of(self, product: RowWise, x: Tensor, width: int) -> Callable[[], Tensor]:
        if self._most_chunks == 1:
            return super().start_reduce_of(product, x, width)
        inputs = self.chunks(x)
        partial = x.new_empty(len(x), width)
        return self._start_sum(partial, lambda number, chunk: product(inputs[number], chunk))

    def _start_sum(
        self, partial: Tensor, fill: Callable[[int, Tensor], object]
    ) -> Callable[[], Tensor]:
        """`fill` gets each chunk of `partial`, with its number, just before that chunk leaves."""
        total, works = partial, []
        if self.sequence_parallel:
            total = partial.new_empty(len(partial) // self.size, *partial.shape[1:])
        pairs = zip(self.parts(total), self.chunks(partial), strict=True)
        for number, (own, chunk) in enumerate(pairs):
            fill(number, chunk)
            if self.sequence_parallel:
                works.append(reduce_scatter(own, chunk, group=self.group, async_op=True))
            else:
                works.append(dist.all_reduce(chunk, group=self.group, async_op=True))

        def wait() -> Tensor:
            while works:
                works.pop(0).wait()
            return total

        return wait

    def sum(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, group=self.group)
        return values

    def stack(self, values: Tensor) -> Tensor:
        stacked = values.new_empty(self.size, *values.shape)
        all_gather(stacked, values.detach().contiguous()[None], group=self.group)
        return stacked


class _AllGathering(Gathering):
    def __init__(self, rows: Tensor, tp: TensorParallelGroup) -> None:
        super().__init__(rows)
        self._tp = tp
        self.works: list[dist.Work] = []  # one for each chunk

    def start(self) -> None:
        if not self.works:
            tp, own = self._tp, self.rows.detach().contiguous()
            self.rows = own.new_empty(len(own) * tp.size, *own.shape[1:])
            pairs = zip(tp.chunks(self.rows), tp.parts(own), strict=True)
            self.works = [all_gather(*pair, group=tp.group, async_op=True) for pair in pairs]

    def wait(self) -> Tensor:
        self.start()
        for work in self.works:
            work.wait()
        return self.rows
