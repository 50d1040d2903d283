"""Shows each step's metrics to the plug-ins' callbacks, none of which can end the run."""

from collections.abc import Sequence

from conf.messages import Notify
from training.job.plugins import Callback, describe_error


class Callbacks:
    def __init__(self, callbacks: Sequence[Callback], notify: Notify) -> None:
        self._callbacks, self._notify = callbacks, notify
        self._failed: set[int] = set()

    def call(self, metrics: dict[str, float]) -> None:
        for number, callback in enumerate(self._callbacks):
            try:
                callback(dict(metrics))
            except (Exception, SystemExit) as error:
                if number not in self._failed:
                    self._notify(
                        f"A plug-in's callback failed at step {metrics['step']}: "
                        f"{describe_error(error)}. Training goes on, and says this only once."
                    )
                self._failed.add(number)
