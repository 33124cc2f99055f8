from typing import Any, ClassVar

from fsbench import Method


class Plain(Method):
    """No regularizer: the task's loss only."""

    display_name = "None"
    full_name = "No regularizer"
    equation = r"\mathcal{L} = \ell"
    neutral: ClassVar[dict[str, Any]] = {}
