"""What a person sees of a run. Only rank 0 prints, and train.log gets the same lines."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import timedelta
from io import BytesIO
from pathlib import Path
from statistics import fmean
from typing import BinaryIO, Self

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from support.log import log, logging_to

_LINES_A_RUN = 20
_LONGEST_SILENCE_S = 30
_TREND_STEPS = 20
_BARS, _MOST_BARS = "▁▂▃▄▅▆▇█", 20


class _Bar(Progress):
    """A progress bar with a second line, so that everything fits in 80 columns."""

    below = ""

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        yield Text(self.below, no_wrap=True)


class Display:
    """While it is open, it prints the messages of `log` too."""

    def __init__(self, is_rank_0: bool, log_path: Path, steps: int) -> None:
        self._is_rank_0, self._log_path, self._steps = is_rank_0, log_path, steps
        self._log: BinaryIO = BytesIO()
        self._console = Console(markup=False, highlight=False, emoji=False)
        columns = (
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}"),
        )
        self._bar = _Bar(*columns, console=self._console, refresh_per_second=4)
        self._step_s: float | None = None
        self._last_line = -math.inf
        self._trend = Trend()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if self._is_rank_0:
            self._stack.enter_context(logging_to(self._print))
        return self

    def __exit__(self, *_: object) -> None:
        self.end_bar()
        self._stack.close()

    def end_bar(self) -> None:
        if self._bar.tasks:
            self._bar.stop()

    def open_log(self) -> None:
        """Until now, the log's lines were only in memory."""
        if self._is_rank_0 and isinstance(held := self._log, BytesIO):
            # Kept open, so that it stays with its run if the folder is moved.
            self._log = self._log_path.open("ab", buffering=0)
            with suppress(OSError):
                self._log.write(held.getvalue())

    def show(self, table: RenderableType) -> None:
        if self._is_rank_0:
            plain = Console(width=120, color_system=None)
            with plain.capture() as text:
                plain.print(table)
            lines, is_terminal = text.get().rstrip(), self._console.is_terminal
            self._console.print(table if is_terminal else lines, soft_wrap=not is_terminal)
            self._write_log(lines)

    def show_step(self, metrics: dict[str, float]) -> None:
        if not self._is_rank_0:
            return
        step, seconds = int(metrics["step"]), metrics["step_time_s"]
        self._step_s = seconds if self._step_s is None else 0.8 * self._step_s + 0.2 * seconds
        left = timedelta(seconds=round(self._step_s * (self._steps - step)))
        status = f"loss {metrics['loss']:.4f}  {metrics['tokens_per_s']:,.0f} tokens/s  {left} left"
        self._trend.add(metrics["loss"])
        health = f"lr {metrics['lr']:.2e}  grad norm {metrics['grad_norm']:.3g}"
        if (change := self._trend.change()) is not None:
            health += f"  trend {change:+.4f}"
        line = f"step {step}/{self._steps}  {status}  {health}"
        if self._console.is_terminal:
            bars = "" if self._console.options.ascii_only else self._trend.bars()
            self._bar.below = f"{health}  {bars}"
            self._advance_bar(step, status)
        regular = step % max(self._steps // _LINES_A_RUN, 1) == 0 or step == self._steps
        if regular or time.monotonic() - self._last_line > _LONGEST_SILENCE_S:
            self._last_line = time.monotonic()
            (self._write_log if self._console.is_terminal else log.info)(line)
        if "skipped" in metrics:
            log.info(f"step {step}: skipped, because the loss or the gradient is not finite")
        if "val_loss" in metrics:
            own = [
                f"{name.removeprefix('val_loss/')} {value:.4f}"
                for name, value in metrics.items()
                if name.startswith("val_loss/")
            ]
            each = f" ({', '.join(own)})" if len(own) > 1 else ""
            log.info(f"step {step}: validation loss {metrics['val_loss']:.4f}{each}")

    def _advance_bar(self, step: int, status: str) -> None:
        if not self._bar.tasks:
            self._bar.add_task(status, total=self._steps)
            self._bar.start()
            self._console.show_cursor(True)  # a killed rank could not restore a hidden cursor
        self._bar.update(self._bar.task_ids[0], completed=step, description=status)

    def _print(self, message: str) -> None:
        self._write_log(message)
        self._console.print(message, soft_wrap=True)

    def _write_log(self, text: str) -> None:
        with suppress(OSError):  # a full disk is reported by the next save
            self._log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n".encode())


class Trend:
    """Where the loss is heading, which one step's noisy value does not tell."""

    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=10 * _TREND_STEPS)

    def add(self, loss: float) -> None:
        if math.isfinite(loss):
            self._losses.append(loss)

    def change(self) -> float | None:
        """The mean loss of the latest steps, minus the mean of as many steps before them."""
        losses, count = list(self._losses), min(_TREND_STEPS, len(self._losses) // 2)
        return fmean(losses[-count:]) - fmean(losses[-2 * count : -count]) if count else None

    def bars(self) -> str:
        losses = list(self._losses)
        if len(losses) < 2:
            return ""
        each = math.ceil(len(losses) / _MOST_BARS)
        means = [fmean(losses[at : at + each]) for at in range(0, len(losses), each)]
        low, span = min(means), max(means) - min(means) or 1
        return "".join(_BARS[round((mean - low) / span * (len(_BARS) - 1))] for mean in means)
