"""The files of `--save`: a run's trained model, and its predictions on the test set."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..interface import conditioning
from ..interface.likelihoods import TargetScale
from ..interface.method import Method
from ..interface.model import get_model
from ..interface.network import Network
from ..interface.stage import Stage
from ..interface.task import Task
from ..utils.errors import InputError
from ..utils.filesystem import write_atomically
from .evaluation import Predictor, StageEvaluation, get_prediction_keys
from .tree_files import write_tree

FILE_NAMES = {"weights": "weights.safetensors", "predictions": "predictions.npz"}
#: The largest difference of the outputs on the check inputs, as a fraction of their largest magnitude. It allows
#: for another device's rounding.
_CHECK_TOLERANCE = 0.05


@dataclass(frozen=True)
class OutputSaver:
    """Writes the `kinds`, keys of `FILE_NAMES`, into `directory`."""

    directory: Path
    kinds: Collection[str]

    def select_problem(self, index: int) -> "OutputSaver":
        return OutputSaver(self.directory / f"problem{index}", self.kinds)

    @property
    def is_complete(self) -> bool:
        return all((self.directory / FILE_NAMES[kind]).is_file() for kind in self.kinds)

    def save(self, stage: Stage, results: list[StageEvaluation]) -> None:
        """`results` are those of every stage, after the last."""
        if "weights" in self.kinds:
            write_tree(self.directory / FILE_NAMES["weights"], _describe_model(stage, results))
        if "predictions" in self.kinds:
            with (
                write_atomically(self.directory / FILE_NAMES["predictions"]) as path,
                path.open("wb") as file,
            ):
                np.savez(
                    file,
                    predictions=np.concatenate([result.predictions for result in results]),
                    targets=np.concatenate([result.targets for result in results]),
                    stages=np.repeat(np.arange(len(results)), [len(result.targets) for result in results]),
                )


def _describe_model(stage: Stage, results: list[StageEvaluation]) -> dict[str, Any]:
    """The tensors of the first head's model have the names of Flax's variables, such as params/Dense_0/kernel."""
    is_per_head = stage.task.multi_head and results[0].predictor.method.overrides("adapt")
    shape, dtype = stage.data.x.shape[1:], stage.data.x.dtype
    first, *others = (
        _export_predictor(r.predictor, shape, dtype) for r in results[: None if is_per_head else 1]
    )
    details: dict[str, Any] = {
        "input_shape": shape,
        "input_dtype": dtype.name,
        "preprocessing": stage.task.preprocessing,
    }
    details |= {"target_scale": tuple(stage.target_scale), "noise": results[0].noise}
    return first | {"fsbench": first["fsbench"] | details | {"other_heads": others}}


def _export_predictor(predictor: Predictor, shape: tuple[int, ...], dtype: np.dtype) -> dict[str, Any]:
    net, params, state = predictor.method.export_model(*predictor[1:])
    variables = {"params": params, **net.state}
    if net.model.conditioned_paths and net.model.is_params(params):
        variables["batch_stats"] = conditioning.remove_slots(net.frozen(params).statistics)
    outputs = _compute_check_outputs(predictor, shape, dtype)
    return variables | {
        "fsbench": {"state": state, "conditioning": net.conditioning, "check_outputs": outputs}
    }


def restore_predictors(
    saved: dict[str, Any], method: Method, task: Task
) -> tuple[list[Predictor], TargetScale]:
    """Return one predictor, or one for each head. Raise `InputError` unless they compute what they did when saved."""
    details, predictors = saved["fsbench"], []
    # The task must not derive this from its data again, which may have changed or be absent.
    vars(task)["preprocessing"] = details["preprocessing"]
    shape, dtype = details["input_shape"], np.dtype(details["input_dtype"])
    for head in (saved, *details["other_heads"]):
        own, model_state = head["fsbench"], {k: v for k, v in head.items() if k not in ("params", "fsbench")}
        params, model_state, inputs = jax.device_put((head["params"], model_state, own["conditioning"]))
        net = Network(get_model(task, shape, dtype), model_state, inputs)
        state = jax.device_put(own["state"]) if method.traced_prediction else own["state"]
        predictors.append(Predictor(method, net, params, state))
        cause = "the code of the task's network or of the method has changed since the model was saved"
        try:
            outputs, expected = _compute_check_outputs(predictors[-1], shape, dtype), own["check_outputs"]
        except Exception as error:
            raise InputError(f"{cause}: {error}") from error
        tolerance = _CHECK_TOLERANCE * np.abs(np.nan_to_num(expected)).max()
        if not np.allclose(outputs, expected, rtol=0, atol=tolerance, equal_nan=True):
            raise InputError(f"{cause}: it gives other outputs")
    return predictors, TargetScale(*details["target_scale"])


def _compute_check_outputs(predictor: Predictor, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Predict on fixed random inputs. Integers are 0 or 1, which any embedding accepts, unless they are pixels."""
    rng, size = np.random.RandomState(0), (8, *shape)
    is_image = dtype == np.uint8 and len(shape) > 1
    x = rng.standard_normal(size) if dtype.kind == "f" else rng.randint(256 if is_image else 2, size=size)
    return predictor.compute_outputs(predictor.split_inputs(x.astype(dtype), 0, get_prediction_keys(0, 0)))
