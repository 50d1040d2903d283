"""Tokenizers, sources and the order of samples."""

from conf.moves import MovedModules

MovedModules.install()
