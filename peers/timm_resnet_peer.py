"""The logits of timm's ResNet-18, with the weights in `path`, on uint8 `pixels` that are resized to `size`."""

import timm
import torch
from exchange import serve
from safetensors.torch import load_file


@torch.no_grad()
def compute_logits(inputs):
    model = timm.create_model("resnet18.a1_in1k").eval()
    model.load_state_dict(load_file(str(inputs["path"])))
    mean, deviation = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))
    x = ((torch.from_numpy(inputs["pixels"]) / 255 - mean) / deviation).permute(0, 3, 1, 2)
    return {"logits": model(torch.nn.functional.interpolate(x, int(inputs["size"]), mode="bilinear")).numpy()}


if __name__ == "__main__":
    serve(compute_logits)
