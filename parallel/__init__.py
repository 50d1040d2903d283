"""The mesh, the executor, and data, sharded and tensor parallelism."""

from conf.moves import MovedModules

MovedModules.install()
