import fsbench

runs = fsbench.run(["none", "smoothing"], "wine", seeds=3, plugins=["smoothing.py", "wine.py"])
print(runs.groupby("method")["accuracy"].mean())
