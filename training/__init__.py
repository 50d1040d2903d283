"""Launch, the training loop, evaluation and tracking."""

from conf.moves import MovedModules

MovedModules.install()
