"""An example plugin package. Once installed, fsbench loads it through its entry points, without `--plugin`."""
