from dataclasses import dataclass

import jax

from fsbench import LogRange, Method, Step, Task, cross_entropy, setting


@dataclass(frozen=True, kw_only=True)
class LabelSmoothing(Method):
    """Label smoothing: cross-entropy against targets that give every class some probability.

    The target is (1 − strength) · onehot(y) + strength / C for C classes, so the true class shares in the
    uniform part. Like `function_l2`, it keeps logits small.
    """

    strength: float = setting(0.1, at_least=0, below=1, search=LogRange(0.01, 0.8))

    display_name = "Label smoothing"
    full_name = "Label smoothing"
    equation = r"\mathcal{L} = (1 - \lambda) \, \ell - \frac{\lambda}{C} \sum_{c=1}^C \log p_c"
    citation = "Szegedy et al. 2016, Rethinking the Inception Architecture for Computer Vision"

    def declines(self, task: Task) -> str | None:
        return "it smooths class labels, and this is a regression task" if task.is_regression else None

    def loss(self, step: Step) -> jax.Array:
        uniform_loss = -jax.nn.log_softmax(step.logits).mean()
        return (1 - self.strength) * cross_entropy(
            step.logits, step.batch.y
        ).mean() + self.strength * uniform_loss
