# wine.py
import flax.linen as nn
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

from fsbench import Data, Task

x, x_test, y, y_test = train_test_split(*load_wine(return_X_y=True), random_state=0)


class Wine(Task):
    classes, learning_rate = 3, 0.01

    def network(self):
        return nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(3)])

    def training_data(self):
        return Data((x - x.mean(0)) / x.std(0), y)

    def test_data(self):
        return Data((x_test - x.mean(0)) / x.std(0), y_test)
