"""The built-in tasks, with their data and networks. They use only the public `fsbench` API."""
