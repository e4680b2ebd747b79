"""Spectral norms, Lipschitz constants, margins and generalization bounds for JAX models."""

import lazy_loader

# The names are in __init__.pyi. They load at first use, so `lipmargin --help` waits for no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
