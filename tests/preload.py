"""The slow imports, made once by the fork server of tests/processes.py."""

import hydra  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp  # noqa: F401

from conf.megatron import import_megatron

import_megatron("datasets.indexed_dataset")
