"""Predictions of neural-tangents for a wide Erf network, in float64. Runs in the pinned environment.

Inputs: `x`, `y`, `x_test`, `ridge` and `times`. Outputs: `KERNEL_TIME_mean` and `KERNEL_TIME_covariance`.
"""

import jax
import neural_tangents as nt
from exchange import Arrays, serve
from neural_tangents import stax


def compute_predictions(inputs: Arrays) -> dict:
    jax.config.update("jax_enable_x64", True)
    _, _, kernel_fn = stax.serial(stax.Dense(1, 2**0.5, 0.1), stax.Erf(), stax.Dense(1, 2**0.5, 0.1))
    predict = nt.predict.gradient_descent_mse_ensemble(
        kernel_fn, inputs["x"], inputs["y"], diag_reg=float(inputs["ridge"])
    )
    return {
        f"{kernel}_{label}_{name}": values
        for kernel in ("nngp", "ntk")
        for label, times in (("finite", inputs["times"]), ("infinite", None))
        for name, values in predict(times, inputs["x_test"], kernel, compute_cov=True)._asdict().items()
    }


if __name__ == "__main__":
    serve(compute_predictions)
