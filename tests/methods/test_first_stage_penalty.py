"""Methods that regularize towards earlier stages have no penalty in the first stage."""

import pytest
from fsbench_methods.ewc import Ewc
from fsbench_methods.fromp import Fromp
from fsbench_methods.function_l2 import FunctionL2
from fsbench_methods.ntk import Ntk
from fsbench_methods.replay import Replay
from harness import evaluate_penalty, flatten_tree, init_first_stage, perturb_params
from toys import RolledBlobs


@pytest.mark.parametrize(
    "method", [Ntk(), FunctionL2(), Replay(), Fromp(), Ewc()], ids=lambda m: type(m).__name__
)
def test_first_continual_stage_has_no_penalty(method):
    stage, params, state = init_first_stage(method, RolledBlobs())
    value, gradient = evaluate_penalty(stage, perturb_params(params), state)
    assert value == 0
    assert not flatten_tree(gradient).any()
