"""Saves timm's Mixer B/16 with random weights to `path`, and gives its logits on `x` under both GELUs."""

import timm
import torch
from exchange import serve
from safetensors.torch import save_file


@torch.no_grad()
def compute_logits(inputs):
    torch.manual_seed(0)
    model = timm.create_model("mixer_b16_224").eval()
    # timm starts the head and the biases at or near zero and the norms at one, which would hide swapped tensors.
    model.head.weight.normal_(std=0.1)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
    save_file(model.state_dict(), str(inputs["path"]))

    x = torch.from_numpy(inputs["x"]).permute(0, 3, 1, 2)
    exact = model(x).numpy()
    for module in model.modules():
        if isinstance(module, torch.nn.GELU):
            module.approximate = "tanh"
    config = model.pretrained_cfg
    return {"exact": exact, "tanh": model(x).numpy(), "mean": config["mean"], "std": config["std"]}


if __name__ == "__main__":
    serve(compute_logits)
