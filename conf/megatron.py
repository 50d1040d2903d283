"""Imports from megatron-core, which takes seconds, so only where it is needed."""

import importlib
import logging
import warnings
from types import ModuleType


def import_megatron(module: str) -> ModuleType:
    """Import `megatron.core.<module>` without its notices about GPU extras that we don't use."""
    logging.getLogger("megatron").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return importlib.import_module(f"megatron.core.{module}")
