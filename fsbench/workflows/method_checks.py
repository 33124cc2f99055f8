"""What every method must do, on the bundled tasks and on the user's."""

import dataclasses
import functools
import typing
from collections.abc import Collection, Generator, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..execution.pairs import find_decline_reason
from ..interface.method import Method, Step
from ..interface.network import Batch, Tree
from ..interface.settings import get_setting_names, get_setting_values
from ..interface.stage import Stage
from ..interface.task import Task
from ..plugins.registry import Plugin, Registry, build_method, build_task
from ..training.checkpoints import Checkpoints
from ..training.experiment import build_first_stage
from ..training.probe import Unregularized
from ..tuning.space import build_region
from ..utils.errors import DivergenceError, InputError
from .check_runs import (
    LONG_STEP_COUNT,
    MIN_EPOCHS,
    SHORT_STEP_COUNT,
    Checker,
    CheckError,
    CheckResult,
    NotApplicableError,
    ShortRun,
    check_resumed_result,
    load_split,
    run_briefly,
    run_cached,
)


def check_method(
    plugin: Plugin, registry: Registry, user_tasks: Mapping[str, Task] | None = None
) -> Iterator[CheckResult]:
    """Skip only the checks that an earlier failure makes meaningless."""
    checker, user_tasks = Checker(), user_tasks or {}
    bundled = {
        p.name: build_task(p, {"epochs": MIN_EPOCHS}) for p in registry.load_all("task") if p.cls.bundled
    }
    tasks = yield from _select_accepted_tasks(checker, plugin, {**bundled, **user_tasks}, user_tasks)
    own_names = [name for name in tasks if name in user_tasks]
    # A method may take one path on supervised tasks and another on continual ones.
    bundled_names = sorted(
        (name for name in tasks if name not in user_tasks), key=lambda n: tasks[n].multi_head
    )
    full_names = [*{tasks[name].continual: name for name in bundled_names}.values(), *own_names]
    # A method that is written for the user's model need not affect the bundled ones.
    effect_names = own_names or full_names
    passed_names = []
    excluded_settings = {f.name for f in dataclasses.fields(plugin.cls) if f.metadata.get("model_dependent")}
    for name, task in tasks.items():
        run = functools.partial(checker.run, f"{plugin.name} on {name}")
        if name in full_names:
            yield from run("has a valid search space", _check_search_space, plugin, task)
        if not (yield from run("trains", _check_training, plugin, task)):
            continue
        # A short run need not beat chance on a harder task.
        if name not in user_tasks and not task.is_regression:
            yield from run("beats chance", _check_accuracy, plugin, task)
        yield from run("stays within the memory size", _check_memory_size, plugin, task)
        if name not in full_names:
            continue
        yield from run("resumes from a checkpoint", _check_method_resumes, plugin, task)
        yield from run("is flat at its anchor", _check_gradient_at_anchor, plugin, task)
        has_effect = True
        if not (yield from run("is plain training at zero strength", _check_neutral_settings, plugin, task)):
            excluded_settings.add("strength")
        elif name in effect_names:
            has_effect = yield from run(
                "differs at positive strength", _check_strength_has_effect, plugin, task
            )
        if has_effect and name in effect_names:
            has_effect = yield from run("differs from no regularizer", _check_method_has_effect, plugin, task)
        passed_names += [name] * has_effect
    # A setting may matter only on a kind of task whose checks failed.
    has_all_kinds = {tasks[n].continual for n in passed_names} == {tasks[n].continual for n in full_names}
    if has_all_kinds and set(passed_names) & set(effect_names):
        arguments = plugin, [tasks[name] for name in passed_names], excluded_settings
        yield from checker.run(plugin.name, "uses every setting", _check_settings_have_effect, *arguments)


def _select_accepted_tasks(
    checker: Checker, plugin: Plugin, tasks: Mapping[str, Task], user_names: Collection[str]
) -> Generator[CheckResult, None, dict[str, Task]]:
    """Yield a result for each exception and each user's task that is declined, and return the accepted tasks."""
    reasons: dict[str, str | None] = {}

    def store_reason(name: str) -> None:
        reasons[name] = find_decline_reason(build_method(plugin, tasks[name], {}), tasks[name])

    for name in tasks:
        subject = f"{plugin.name} on {name}"
        yield from (r for r in checker.run(subject, "accepts or declines", store_reason, name) if r.failure)
        if reasons.get(name) and name in user_names:
            yield CheckResult(subject, f"declines ({reasons[name]})", None)
    if len(reasons) == len(tasks) and all(reasons.values()):
        yield CheckResult(
            plugin.name, "accepts a task", "it declines all; name one that it accepts with --task"
        )
    return {name: tasks[name] for name, reason in reasons.items() if not reason}


def _compute_nll(method: Method, task: Task, step_count: int = SHORT_STEP_COUNT) -> float:
    return run_cached(method, task, step_count).metrics["nll"]


def _have_same_result(first: Method, second: Method, task: Task) -> bool:
    return all(
        np.isclose(_compute_nll(first, task, count), _compute_nll(second, task, count), rtol=1e-6, atol=0)
        for count in (SHORT_STEP_COUNT, LONG_STEP_COUNT)
    )


def _check_training(plugin: Plugin, task: Task) -> None:
    method = build_method(plugin, task, {})
    try:
        run_cached(method, task)
    except DivergenceError as error:
        for point_name, stage, params, state in _iterate_anchors(method, task):
            _compute_max_gradient(method, stage, params, state, point_name)
        raise CheckError(f"{error}; is the default strength far too high?") from error


def _check_accuracy(plugin: Plugin, task: Task) -> None:
    if (
        accuracy := run_cached(build_method(plugin, task, {}), task).metrics["accuracy"]
    ) <= 1.2 / task.classes:
        raise CheckError(
            f"validation accuracy is {accuracy:.1%}, which is chance level; is the default strength far too high?"
        )


def _check_memory_size(plugin: Plugin, task: Task) -> None:
    stored = run_cached(build_method(plugin, task, {}), task).stored
    if not (task.continual and stored and stored.examples) or plugin.cls.exceeds_budget:
        raise NotApplicableError
    if stored.examples > (limit := task.stages * task.memory_size):
        raise CheckError(f"it stores {stored.examples} examples; stages × memory_size allows {limit}")


def _check_method_resumes(plugin: Plugin, task: Task) -> None:
    method = build_method(plugin, task, {})

    def compute_nll(checkpoints: Checkpoints) -> float:
        return run_briefly(method, task, checkpoints=checkpoints).metrics["nll"]

    check_resumed_result(compute_nll, "validation NLL", "stage.rng or step.key")


def _check_search_space(plugin: Plugin, task: Task) -> None:
    space = plugin.cls.search_space(task)
    build_region(space, lambda values: build_method(plugin, task, values), task)
    if "strength" in get_setting_names(plugin.cls) and space.keys() <= {"learning_rate"}:
        raise CheckError("the tuner would never vary it; declare `strength` with search=LogRange(low, high)")


def _check_neutral_settings(plugin: Plugin, task: Task) -> None:
    neutral = plugin.cls.neutral
    if neutral is None or (neutral is Method.neutral and "strength" not in get_setting_names(plugin.cls)):
        raise NotApplicableError
    if missing := neutral.keys() - set(get_setting_names(plugin.cls)):
        raise CheckError(f"it has no setting {missing.pop()!r}; add it, or override `neutral`")
    off = build_method(plugin, task, neutral | {"learning_rate": task.learning_rate})
    if not np.isclose(
        _compute_nll(off, task),
        _compute_nll(Unregularized(learning_rate=task.learning_rate), task),
        rtol=1e-4,
    ):
        raise CheckError(
            f"with {neutral} it differs from no regularizer; is every term multiplied by the strength?"
        )


def _check_strength_has_effect(plugin: Plugin, task: Task) -> None:
    if "strength" not in get_setting_names(plugin.cls):
        raise NotApplicableError
    base = plugin.cls.neutral or {}
    strengths = 0.0, get_setting_values(build_method(plugin, task, {}))["strength"]
    off, on = (build_method(plugin, task, base | {"strength": value}) for value in strengths)
    if _have_same_result(off, on, task):
        raise CheckError(_explain_no_effect(on, "at strength 0"))


def _check_method_has_effect(plugin: Plugin, task: Task) -> None:
    method = build_method(plugin, task, {})
    if method.neutral == {}:  # It declares that it is plain training.
        raise NotApplicableError
    if _have_same_result(method, Unregularized(learning_rate=method.learning_rate), task):
        raise CheckError(_explain_no_effect(method, "with `none`"))


def _explain_no_effect(method: Method, reference: str) -> str:
    subject, remedy = "method", "Its hooks must change the training steps or the predictions"
    if method.overrides("penalty"):
        subject = "penalty"
        remedy = "It must depend on step.params or step.logits, with no stop_gradient or argmax in between"
    elif method.overrides("wrap_layer"):
        remedy = "`wrap_layer` changes no layer of this model; see inspect_model(task).layer_kinds"
    return (
        f"the {subject} does nothing: training is the same as {reference}. {remedy}. "
        "If it cannot apply to this task, return the reason from `declines`"
    )


def _check_gradient_at_anchor(plugin: Plugin, task: Task) -> None:
    if not (task.continual and plugin.cls.anchored and plugin.cls.end_stage is not Method.end_stage):
        raise NotApplicableError
    method = build_method(plugin, task, {})
    *_, (point_name, stage, params, state) = _iterate_anchors(method, task)
    rng = np.random.default_rng(0)
    perturbed = jax.tree.map(lambda p: p + 0.1 * rng.normal(size=p.shape).astype(p.dtype), params)
    at_anchor = _compute_max_gradient(method, stage, params, state, point_name)
    away = _compute_max_gradient(method, stage, perturbed, state, point_name)
    if at_anchor > 1e-4 * away:
        raise CheckError(
            f"max |penalty gradient| {point_name} is {at_anchor:.3g}, expected at most {1e-4 * away:.3g}; "
            "set `anchored = False` if this is intended"
        )


def _check_settings_have_effect(plugin: Plugin, tasks: list[Task], excluded: Collection[str]) -> None:
    def changes_result(task: Task, name: str, value: Any) -> bool:
        try:
            method = build_method(plugin, task, {name: value})
        except InputError:  # Out of bounds.
            return False
        try:
            default = build_method(plugin, task, {})
            return bool(method.declines(task)) or _compute_nll(method, task) != _compute_nll(default, task)
        except (DivergenceError, InputError):
            return True

    messages = [
        f"the setting {name!r} is ignored: {values[0]} gives the same result as {default}"
        for name, default in get_setting_values(build_method(plugin, tasks[0], {})).items()
        if name not in excluded
        for values in _list_alternatives(typing.get_type_hints(plugin.cls)[name], default)
        if not any(changes_result(task, name, value) for value in values for task in tasks)
    ]
    if messages:
        raise CheckError(*messages)


def _list_alternatives(annotation: Any, default: Any) -> list[list[Any]]:
    """Lists of values: at least one of each list must change the outcome."""
    if annotation is float:
        return [[default / 10 or 0.1, default * 3, default * 1000]]
    if annotation is int:
        return [[default // 2, default + 1]]
    options = (True, False) if annotation is bool else typing.get_args(annotation)
    return [[option] for option in options if option != default]


def _iterate_anchors(method: Method, task: Task) -> Iterator[tuple[str, Stage, Tree, Tree]]:
    stage, params = build_first_stage(method, task, load_split(task), 0, ShortRun(method, 0, Checkpoints()))
    params, state = method.start(stage, params)
    yield "at the initial parameters", stage, params, state
    params, state = method.learn(stage, params, state)
    yield "at the previous stage's final parameters", stage, params, method.end_stage(stage, params, state)


def _compute_max_gradient(method: Method, stage: Stage, params: Tree, state: Tree, point_name: str) -> float:
    """Return the largest absolute entry of the penalty's gradient, which must be finite."""
    batch = stage.take(np.arange(min(stage.task.batch_size, stage.size)))

    @jax.jit
    @jax.grad
    def compute_gradient(params: Tree, state: Tree, batch: Batch) -> jax.Array:
        step = Step(stage.net, params, state, batch, jax.random.key(0), jnp.int32(0), jnp.int32(stage.size))
        return jnp.asarray(method.penalty(step), float)

    gradient = compute_gradient(params, state, batch)
    largest = float(np.max([np.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(gradient)]))
    if not np.isfinite(largest):
        raise CheckError(
            f"the penalty's gradient is NaN or infinite {point_name}. A norm or square root has no gradient at zero: "
            "square it, or use sqrt(x + 1e-6)"
        )
    return largest
