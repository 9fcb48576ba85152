import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

SCRIPT = """
import napari, numpy
viewer = napari.Viewer()
viewer.add_image(numpy.zeros((8, 8)))
viewer.screenshot()
import thyroscope

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def double(values):
    tl.store(values + tl.arange(0, 64), 2 * tl.load(values + tl.arange(0, 64)))

source = triton.compiler.ASTSource(double, {"values": "*fp32"})
print(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"])
viewer.add_points([[1, 1]])
viewer.screenshot()
viewer.close()
"""


@pytest.mark.skipif(not find_spec("triton"), reason="triton is not installed")
def test_triton_compiles_a_cuda_kernel_after_opengl_has_loaded(tmp_path):
    """timm and `torch.compile` import triton, whose LLVM segfaults if it binds to the one that Mesa loaded."""
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    process = subprocess.run([sys.executable, script], check=False, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    assert ".entry double" in process.stdout
