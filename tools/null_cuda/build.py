"""Compiles the stand-ins for this Python's torch, and gives the environment that loads them."""

import fcntl
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).parent
_LIBRARY = "libcuda.so.1"


def has_real_gpu() -> bool:
    return Path("/dev/nvidiactl").exists() and "NULL_CUDA_GPUS" not in os.environ


def environment(gpus: int = 1, logs: Path | None = None) -> dict[str, str]:
    """The variables under which a new process sees that many null GPUs, and logs to that folder."""
    folder = _built()
    return {
        "LD_PRELOAD": str(folder / _LIBRARY),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "NULL_CUDA_GPUS": str(gpus),
        **({"NULL_CUDA_LOGS": str(logs)} if logs else {}),
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # cuDNN has no stand-in
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # What is tuned here must never reach a real GPU.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_HOME": str(folder),
    }


def _built() -> Path:
    packages = Path(find_spec("torch").origin).parent.parent
    if not (packages / "nvidia/cu13/include/crt").is_dir():
        sys.exit(
            "error: the null runtime needs torch's CUDA 13 build and CUDA's headers\n"
            "Run `make setup-cuda`, and use .venv-cuda/bin/python."
        )
    folder = Path(sys.prefix, "null_cuda")
    folder.mkdir(exist_ok=True)
    library = folder / _LIBRARY
    inputs = [*SOURCES.glob("*.[ch]*"), Path(__file__), packages / "torch/version.py"]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists() or any(p.stat().st_mtime > library.stat().st_mtime for p in inputs):
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                _compile(packages, Path(scratch)).replace(library)
            for alias in (folder / "libcuda.so", folder / "libnvidia-ml.so.1"):
                alias.unlink(missing_ok=True)
                alias.symlink_to(_LIBRARY)
    return folder


def _compile(packages: Path, scratch: Path) -> Path:
    def run(*command: object) -> str:
        return subprocess.check_output(list(map(str, command)), cwd=scratch, text=True)

    cuda = packages / "nvidia/cu13/include"
    includes = [f"-isystem{folder}" for folder in (cuda, packages / "nvidia/nccl/include")]
    run("g++", "-std=c++17", "-O1", "-fPIC", "-c", *includes, *SOURCES.glob("*.cpp"))
    objects = list(scratch.glob("*.o"))

    # Every other function that torch or Triton may call just succeeds.
    needed = run("nm", "-Du", *packages.glob("torch/lib/lib*.so"))
    names = set(re.findall(r"\b(?:__cuda|cuda[A-Z]|cublas|nccl)\w+", needed))
    for header in (cuda / "cuda.h", packages / "torch/include/c10/cuda/driver_api.h"):
        names |= set(re.findall(r"\b(?:cu|nvml)[A-Z]\w+", header.read_text()))
    names -= set(run("nm", "--defined-only", *objects).split())
    (scratch / "rest.c").write_text("".join(f"int {name}() {{ return 0; }}\n" for name in names))
    run("gcc", "-fPIC", "-c", "rest.c")
    run("g++", "-shared", f"-Wl,-soname,{_LIBRARY}", *objects, "rest.o", "-ldl", "-o", _LIBRARY)
    return scratch / _LIBRARY
