"""Empirical kernels by neural-tangents, on pure-JAX copies of the tasks' networks. Runs in the pinned environment.

Inputs: `network`, `x`, optionally `x2`, the Flax variables under their paths (`params/Dense_0/kernel`), the `forms` to
compute and optionally the `implementations` to time, each `repeats` times.
Outputs: a kernel per form, and `seconds`.
"""

from functools import partial

import jax
import jax.numpy as jnp
import neural_tangents as nt
import numpy as np
from exchange import Arrays, measure_min_seconds, serve

Weights = dict[str, jax.Array]


def apply_dense(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"params/{name}/kernel"] + weights[f"params/{name}/bias"]


def apply_conv(weights: Weights, name: str, x: jax.Array, padding: int, stride: int = 1) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    kernel = weights[f"params/{name}/kernel"]
    return jax.lax.conv_general_dilated(x, kernel, [stride] * 2, [(padding, padding)] * 2, None, None, layout)


def apply_mlp(weights: Weights, x: jax.Array) -> jax.Array:
    x = x.reshape(len(x), -1)
    for name in ("Dense_0", "Dense_1"):
        x = jax.nn.relu(apply_dense(weights, name, x))
    return apply_dense(weights, "Dense_2", x)


def apply_lenet(weights: Weights, x: jax.Array) -> jax.Array:
    for name, padding in (("Conv_0", 2), ("Conv_1", 0), ("Conv_2", 0)):
        x = jax.nn.relu(apply_conv(weights, name, x, padding) + weights[f"params/{name}/bias"])
        n, side, _, channels = x.shape
        if side > 1:
            x = x.reshape(n, side // 2, 2, side // 2, 2, channels).mean(axis=(2, 4))
    x = jax.nn.relu(apply_dense(weights, "Dense_0", x.reshape(len(x), -1)))
    return apply_dense(weights, "Dense_1", x)


def apply_resnet18(weights: Weights, x: jax.Array) -> jax.Array:
    def apply_conv_and_norm(block: str, index: int, x: jax.Array, padding: int, stride: int) -> jax.Array:
        norm = f"{block}BatchNorm_{index}"
        x = apply_conv(weights, f"{block}Conv_{index}", x, padding, stride)
        x = x - weights[f"batch_stats/{norm}/mean"]
        scale = weights[f"params/{norm}/scale"] * jax.lax.rsqrt(weights[f"batch_stats/{norm}/var"] + 1e-5)
        return x * scale + weights[f"params/{norm}/bias"]

    x = jax.nn.relu(apply_conv_and_norm("", 0, x, 1, 1))
    for index, stride in enumerate((1, 1, 2, 1, 2, 1, 2, 1)):
        block = f"ResidualBlock_{index}/"
        residual = jax.nn.relu(apply_conv_and_norm(block, 0, x, 1, stride))
        residual = apply_conv_and_norm(block, 1, residual, 1, 1)
        x = jax.nn.relu(residual + (x if stride == 1 else apply_conv_and_norm(block, 2, x, 0, stride)))
    return apply_dense(weights, "Dense_0", x.mean(axis=(1, 2)))


def apply_transformer(weights: Weights, tokens: jax.Array) -> jax.Array:
    def normalize(index: int, x: jax.Array) -> jax.Array:
        name = f"params/LayerNorm_{index}"
        return jax.nn.standardize(x, epsilon=1e-6) * weights[f"{name}/scale"] + weights[f"{name}/bias"]

    def project(name: str, subscripts: str, x: jax.Array) -> jax.Array:
        return jnp.einsum(subscripts, x, weights[f"params/{name}/kernel"]) + weights[f"params/{name}/bias"]

    x = weights["params/Embed_0/embedding"][tokens] + weights["params/positions"]
    for block in range(2):
        name, inputs = f"MultiHeadDotProductAttention_{block}", normalize(2 * block, x)
        query, key, value = (
            project(f"{name}/{part}", "ntd,dhk->nthk", inputs) for part in ("query", "key", "value")
        )
        attention = jax.nn.softmax(jnp.einsum("nthk,nshk->nhts", query, key) / query.shape[-1] ** 0.5)
        x += project(f"{name}/out", "nthk,hkd->ntd", jnp.einsum("nhts,nshk->nthk", attention, value))
        hidden = jax.nn.gelu(apply_dense(weights, f"Dense_{2 * block}", normalize(2 * block + 1, x)))
        x += apply_dense(weights, f"Dense_{2 * block + 1}", hidden)
    return apply_dense(weights, "Dense_4", x.mean(axis=1))


NETWORKS = {
    "mlp": apply_mlp,
    "lenet": apply_lenet,
    "resnet18": apply_resnet18,
    "transformer": apply_transformer,
}

# For each form: the axis arguments of `empirical_ntk_fn`, and the conversion of its result to fsbench's layout.
FORMS = {
    "per_class": ({"trace_axes": (), "diagonal_axes": (-1,)}, lambda k: k.transpose(2, 0, 1)),
    "full": ({"trace_axes": ()}, lambda k: k.transpose(0, 2, 1, 3)),
    "diagonal": ({"trace_axes": (), "diagonal_axes": (0, -1)}, lambda k: k.T),
    # neural-tangents' own trace is a mean over outputs.
    "trace": ({"trace_axes": (), "diagonal_axes": (-1,)}, lambda k: k.sum(-1)),
}


def compute_kernels(inputs: Arrays) -> dict:
    jax.config.update("jax_enable_x64", inputs["x"].dtype == np.float64)
    network = NETWORKS[str(inputs["network"])]
    params, batch_stats = (
        {name: jnp.asarray(array) for name, array in inputs.items() if name.startswith(collection)}
        for collection in ("params/", "batch_stats/")
    )
    x, x2 = jax.device_put((inputs["x"], inputs.get("x2")))

    def compute_kernel(
        form: str,
        implementation: str,
        params: Weights,
        batch_stats: Weights,
        x: jax.Array,
        x2: jax.Array | None,
    ) -> jax.Array:
        axes, rearrange = FORMS[form]
        kernel_fn = nt.empirical_ntk_fn(
            lambda params, x: network(params | batch_stats, x),
            vmap_axes=0,
            implementation=nt.NtkImplementation[implementation],
            **axes,
        )
        return rearrange(kernel_fn(x, x2, params))

    def make_blocking_call(form: str, implementation: str) -> partial:
        jitted = jax.jit(partial(compute_kernel, form, implementation))
        return partial(lambda *arrays: jitted(*arrays).block_until_ready(), params, batch_stats, x, x2)

    results = {str(form): make_blocking_call(form, "STRUCTURED_DERIVATIVES")() for form in inputs["forms"]}
    calls = (make_blocking_call("per_class", name) for name in inputs.get("implementations", ()))
    return results | {
        "seconds": np.array([measure_min_seconds(call, int(inputs["repeats"])) for call in calls])
    }


if __name__ == "__main__":
    serve(compute_kernels)
