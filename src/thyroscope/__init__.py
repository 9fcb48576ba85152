"""Thyroid cytology from whole slides. The public names are listed in `__init__.pyi` and load on first use."""

import lazy_loader

from thyroscope.triton_loader import install_triton_preloader as _install_triton_preloader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_install_triton_preloader()
