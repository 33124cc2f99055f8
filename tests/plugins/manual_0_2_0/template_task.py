"""Try it with:

fsbench check template_task.py
fsbench run --plugin template_task.py --method none,ntk --task template_task --seeds 5
"""

import flax.linen as nn
import numpy as np

from fsbench import Data, Task

# Put your own arrays here: inputs (n, ...) and labels (n,) from 0 to classes - 1.
x = np.random.default_rng(0).normal(size=(2000, 8)).astype(np.float32)
y = (x[:, 0] * x[:, 1] > 0).astype(int)


class TemplateTaskTask(Task):
    """Do the first two coordinates have the same sign?"""

    name = "template_task"
    classes = 2

    def network(self):
        return nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(self.classes)])

    def training_data(self):
        return Data(x[:1500], y[:1500])  # A tenth of this becomes the validation data.

    def test_data(self):
        return Data(x[1500:], y[1500:])
