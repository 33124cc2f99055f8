"""What a plugin author imports, through the top-level package."""

import lazy_loader

# `fsbench.metrics` is resolved as an attribute of this package.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["metrics"])
