"""The built-in methods, one per module. They use only the public `fsbench` API."""
