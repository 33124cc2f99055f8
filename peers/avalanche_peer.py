"""Seconds per training step in Avalanche's own loop, on a second experience, so that penalties are active.

Only the epochs are timed: not the work at an experience's ends, such as EWC's Fisher. Loggers and metrics
are off, and the inputs are float tensors in memory, with no transforms.
"""

import time

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.core import SupervisedPlugin
from avalanche.models import SimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, EWCPlugin, ReplayPlugin, SynapticIntelligencePlugin
from exchange import serve


class EpochTimer(SupervisedPlugin):
    def before_training_exp(self, strategy, **_):
        self.seconds_per_step = []

    def before_training_epoch(self, strategy, **_):
        self.start, self.steps = time.perf_counter(), 0

    def after_training_iteration(self, strategy, **_):
        self.steps += 1

    def after_training_epoch(self, strategy, **_):
        self.seconds_per_step.append((time.perf_counter() - self.start) / self.steps)


def make_dataset(x, y):
    data = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y).long())
    data.targets = y.tolist()
    return as_classification_dataset(data)


def time_methods(inputs):
    stream = benchmark_from_datasets(train=list(map(make_dataset, inputs["x"], inputs["y"]))).train_stream
    plugins = {
        "none": [],
        "ewc": [EWCPlugin(ewc_lambda=1.0)],
        "si": [SynapticIntelligencePlugin(si_lambda=1.0)],
        "replay": [ReplayPlugin(int(inputs["memory_size"]), batch_size_mem=int(inputs["replayed"]))],
    }
    results = {}
    for name in map(str, inputs["methods"]):
        torch.manual_seed(0)
        model, timer = SimpleMLP(10, 784, hidden_size=256, hidden_layers=2, drop_rate=0), EpochTimer()
        strategy = Naive(
            model=model,
            optimizer=torch.optim.Adam(model.parameters(), 1e-3),
            train_mb_size=int(inputs["batch_size"]),
            plugins=[*plugins[name], timer],
            evaluator=EvaluationPlugin(loggers=[]),
        )
        for experience, epochs in zip(stream, (1, int(inputs["epochs"])), strict=True):
            strategy.train_epochs = epochs
            strategy.train(experience)
        results[name] = min(timer.seconds_per_step)
    return results | {"parameters": sum(p.numel() for p in model.parameters())}


if __name__ == "__main__":
    serve(time_methods)
