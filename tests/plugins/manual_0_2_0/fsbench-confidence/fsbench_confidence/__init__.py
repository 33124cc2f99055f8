"""An example of a plugin package. Once it is installed, fsbench finds it with no `--plugin`."""
