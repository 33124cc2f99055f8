"""The diagonal of the Fisher information, from per-example gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fsbench import Batch, Network, Stage, Tree, cross_entropy, squared_gradients


def compute_fisher_sum(stage: Stage, params: Tree, *, empirical: bool = False) -> Tree:
    """Return Σₙ Σ_c p_c(xₙ) (∇ log p_c(xₙ))² over the stage, or Σₙ (∇ log p_yₙ(xₙ))² if `empirical`.

    The first equals Σₙ diag(Jₙᵀ (diag p − ppᵀ) Jₙ), the diagonal of the Gauss–Newton matrix.
    """
    fisher = optax.tree.zeros_like(params)
    for batch, mask in stage.batches():
        # Block on each batch, or asynchronous dispatch would queue all of the stage's batches on the device.
        fisher = jax.block_until_ready(_accumulate_batch(fisher, stage.net, params, batch, mask, empirical))
    return fisher


@jax.jit(static_argnames="empirical")
def _accumulate_batch(
    fisher: Tree, net: Network, params: Tree, batch: Batch, mask: np.ndarray, empirical: bool
) -> Tree:
    net = net.frozen(params)

    def compute_weighted_log_probs(params: Tree, masked_batch: tuple[Batch, jax.Array]) -> jax.Array:
        examples, is_valid = masked_batch
        logits = net(params, examples)
        if empirical:
            return (is_valid * cross_entropy(logits, examples.y))[:, None]
        log_probs = jax.nn.log_softmax(logits)
        return is_valid[:, None] * jax.lax.stop_gradient(jnp.exp(log_probs / 2)) * log_probs

    return optax.tree.add(fisher, squared_gradients(compute_weighted_log_probs, params, (batch, mask)))
