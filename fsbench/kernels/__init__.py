"""The empirical and the analytic NTK, and the RKHS norm. This package imports no other part of fsbench."""

import lazy_loader

# `fsbench.analytic` is resolved as an attribute of this package.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["analytic"])
