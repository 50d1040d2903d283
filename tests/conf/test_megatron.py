import subprocess
import sys

# As in megatron-core 0.21, which Python 3.11 cannot install.
PACKAGE = {
    "__init__.py": "from megatron.core.kernels import stash",
    "kernels.py": "import triton\n\n@triton.jit\ndef stash(): ...",
    "guarded.py": "try:\n    import triton\nexcept ImportError:\n    answer = 42",
}
SCRIPT = """
import sys
from conf.megatron import import_megatron

sys.modules["triton"], finders = None, sys.meta_path[:]
print(import_megatron("guarded").answer, sys.meta_path == finders)
import_megatron("kernels").stash()
"""


def test_without_triton_only_megatron_s_kernels_are_missing(tmp_path):
    (core := tmp_path / "megatron/core").mkdir(parents=True)
    (core.parent / "__init__.py").touch()
    for name, source in PACKAGE.items():
        (core / name).write_text(source)
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "42 True\n", done.stderr
    assert done.stderr.endswith("megatron.core.kernels needs triton\n")
