"""Safetensors checkpoints, and Hugging Face import and export."""

from conf.moves import MovedModules

MovedModules.install()
