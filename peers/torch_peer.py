"""Seconds per SGD step of LeNet or ResNet-18 in plain, eager PyTorch, in each memory layout."""

import torch
import torchvision
from exchange import measure_min_seconds, serve
from torch import nn


def build_lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 120, 5), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def build_resnet18():
    """The CIFAR form, with ordinary batch norm."""
    model = torchvision.models.resnet18(num_classes=10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model


def measure_seconds_per_step(model, layout, inputs):
    device = str(inputs.get("device", "cpu"))
    model = model.to(device, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
    x, y = torch.from_numpy(inputs["x"]).permute(0, 3, 1, 2), torch.from_numpy(inputs["y"]).long()
    # Unlike `contiguous`, `clone` also sets the strides of an image with one channel.
    x, y, size = x.to(device).clone(memory_format=layout), y.to(device), int(inputs["batch_size"])

    def train_epoch():
        for rows in torch.randperm(len(y), device=device).split(size):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows] / 255), y[rows]).backward()
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return measure_min_seconds(train_epoch, int(inputs["repeats"])) * size / len(y)


def time_layouts(inputs):
    # JAX's defaults on a GPU: TF32 in products and convolutions, and autotuned convolution algorithms.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = True
    build = {"lenet": build_lenet, "resnet18": build_resnet18}[str(inputs["network"])]
    layouts = {"channels_first": torch.contiguous_format, "channels_last": torch.channels_last}
    seconds = {name: measure_seconds_per_step(build(), layout, inputs) for name, layout in layouts.items()}
    return seconds | {"parameters": sum(p.numel() for p in build().parameters())}


if __name__ == "__main__":
    serve(time_layouts)
