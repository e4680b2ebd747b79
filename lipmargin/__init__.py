"""Spectral norms, Lipschitz constants, margins and generalization bounds for JAX models.

`analyze` gives a whole report on a trained model, `measure` its norms alone, and `monitor` follows
them through training. `lipmargin.bounds` holds the bounds' formulas, and `lipmargin.runs` reads a
run's folder. With the extra `train`, import `lipmargin.training` and `lipmargin.figures` too.
"""

import lazy_loader

__version__ = "0.2.0"

# The names are in __init__.pyi. They load at first use, so `lipmargin --help` waits for no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
