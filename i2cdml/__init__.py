"""Image-to-class distances: NBNN, and the metric learning of Wang, Hu and Chia (ECCV 2010)."""

import lazy_loader

# The names are in `__init__.pyi`. Each is imported on first use, so a command loads what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
