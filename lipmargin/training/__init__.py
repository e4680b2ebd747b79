"""The trainer: a client of lipmargin's public functions. It needs the extra `train`."""

import lazy_loader

# The names are in __init__.pyi. They load at first use, so a mistyped flag waits for no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
