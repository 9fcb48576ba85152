"""Keep triton from binding to the LLVM that Mesa has loaded for OpenGL, which crashes the process.

timm, torchvision, optimizers and `torch.compile` all import triton, so an import hook covers every one of them.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder


class _TritonPreloader:
    """A finder that only preloads triton's library, with priority for its own symbols. The import then reuses it."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if name == "triton._C.libtriton":
            import ctypes

            if hasattr(ctypes.CDLL(None), "LLVMContextCreate") and (spec := PathFinder.find_spec(name, path)):
                ctypes.CDLL(spec.origin, os.RTLD_DEEPBIND)


def install_triton_preloader() -> None:
    if sys.platform == "linux":
        sys.meta_path.insert(0, _TritonPreloader())
