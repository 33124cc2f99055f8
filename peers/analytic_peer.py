"""Compute or time analytic kernels with neural-tangents' stax. Runs in the pinned environment.

`cases` is a JSON list, from `analytic_cases.serialize_cases`. Case i has the input `x1_i` and optionally `x2_i`.
Its output is `result_i`: the kernel, or the minimum seconds over its `batch_sizes` (0 for unbatched) if it has any.
"""

import json

import jax
import neural_tangents as nt
from exchange import Arrays, measure_min_seconds, serve
from jax.experimental import enable_x64
from neural_tangents import stax


def make_stax_layer(kind: str, settings: dict) -> tuple:
    window = (settings.get("window"),) * 2
    if kind == "AvgPool":
        return stax.AvgPool(window, strides=window)
    if kind in ("Relu", "Erf", "Gelu", "Flatten", "GlobalAvgPool"):
        return getattr(stax, kind)()
    deviations = {"W_std": settings["weight_variance"] ** 0.5, "b_std": settings["bias_variance"] ** 0.5}
    if kind == "Conv":
        return stax.Conv(1, window, padding=settings["padding"], **deviations)
    return stax.Dense(1, **deviations)


def run_case(case: dict, x1: jax.Array, x2: jax.Array | None) -> jax.Array | float:
    _, _, kernel_fn = stax.serial(*(make_stax_layer(*layer) for layer in case["layers"]))
    unbatched = jax.jit(kernel_fn, static_argnums=2)

    def measure_seconds(batch_size: int) -> float:
        # nt.batch compiles its blocks itself.
        function = nt.batch(kernel_fn, batch_size, device_count=0) if batch_size else unbatched
        return measure_min_seconds(
            lambda: function(x1, x2, case["kernel"]).block_until_ready(), case["repeats"]
        )

    return (
        min(map(measure_seconds, case["batch_sizes"]))
        if case["batch_sizes"]
        else unbatched(x1, x2, case["kernel"])
    )


def compute_cases(inputs: Arrays) -> dict:
    outputs = {}
    for index, case in enumerate(json.loads(inputs["cases"].item())):
        x1, x2 = inputs[f"x1_{index}"], inputs.get(f"x2_{index}")
        with enable_x64(x1.dtype == "float64"):
            outputs[f"result_{index}"] = run_case(case, *jax.device_put((x1, x2)))
    return outputs


if __name__ == "__main__":
    serve(compute_cases)
