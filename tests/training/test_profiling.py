import jax.numpy as jnp
from harness import get_cached_split
from toys import RolledBlobs

from fsbench import Method
from fsbench.training.profiling import make_step_timer


def test_timed_steps_have_the_state_that_learn_prepares():
    traced_states = []

    class PreparesState(Method):
        def learn(self, stage, params, state):
            return stage.fit(params, jnp.zeros(3))[0], None

        def penalty(self, step):
            traced_states.append(step.state)
            return 0.0

    task = RolledBlobs()
    assert make_step_timer(PreparesState(), task, get_cached_split(task), step_count=2)() > 0
    assert {jnp.shape(state) for state in traced_states} == {(3,)}
