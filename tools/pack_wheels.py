"""Packs into wheels/ what a PyTorch image lacks to run Pipeloom and its GPU tests.

The host must have torch, numpy, safetensors, tokenizers, huggingface_hub, pyarrow and transformers,
which are too large to carry. There, `python -m tools.gpu_report` installs the wheels.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
WHEELS = ROOT / "wheels"
_WITH_DEPENDENCIES = [
    *("hydra-core", "wandb", "backports.zstd", "xxhash", "psutil", "rich", "filelock", "fla-core"),
    *("pytest", "pytest-timeout", "pytest-xdist", "hypothesis"),
]
_GLIBC_MINORS = range(17, 32)  # pip matches each exactly


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the host's version")
    parser.add_argument("--machine", default="x86_64", help="the host's, as by uname -m")
    options = parser.parse_args()
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    for_host = [f"--platform={platform}_{options.machine}" for platform in platforms]
    for_host += [f"--python-version={options.python}", "--only-binary=:all:"]

    with tempfile.TemporaryDirectory() as folder:
        # Hydra's parser is published as source alone, and is pure Python.
        _pip("wheel", f"--wheel-dir={folder}", "antlr4-python3-runtime")
        download = ["download", *for_host, f"--dest={folder}", f"--find-links={folder}"]
        _pip(*download, *_WITH_DEPENDENCIES)
        _pip(*download, "--no-deps", "megatron-core")  # its dependency is torch
        packed = WHEELS / options.python
        for earlier in packed.glob("*.whl"):
            earlier.unlink()
        packed.mkdir(parents=True, exist_ok=True)  # not with the temporary folder's private mode
        for wheel in Path(folder).iterdir():
            shutil.move(wheel, packed)
    sizes = [path.stat().st_size for path in packed.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 1e6:.1f} MB, in {packed}")


def _pip(*arguments: str) -> None:
    pinned = f"--constraint={ROOT / 'constraints.txt'}"
    if subprocess.run([sys.executable, "-m", "pip", *arguments, pinned, "--quiet"]).returncode:
        sys.exit("error: pip failed, as it says above\nRun this where pip can reach an index.")


if __name__ == "__main__":
    main()
