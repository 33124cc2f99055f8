"""The time at which `--timeout-minutes` stops a command."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

#: After this many further seconds, work that never calls `check_deadline` is interrupted.
GRACE_SECONDS = 20.0
#: In seconds since the epoch, so that it means the same in a worker on another node.
_DEADLINE: ContextVar[float] = ContextVar("deadline", default=math.inf)


class DeadlineReached(BaseException):
    """Like KeyboardInterrupt it is no `Exception`, so that a run that it stops is not recorded as failed."""


class CommandTimeoutError(TimeoutError):
    """What the caller of a command receives for `DeadlineReached`."""


def get_deadline() -> float:
    return _DEADLINE.get()


def is_past_deadline() -> bool:
    return time.time() >= _DEADLINE.get()


def check_deadline() -> None:
    if is_past_deadline():
        raise DeadlineReached


@contextmanager
def enforce_deadline(deadline: float) -> Iterator[None]:
    """Apply `deadline` inside this context, unless an earlier one applies already."""
    if deadline >= _DEADLINE.get():
        yield
        return

    def interrupt(*_: object) -> NoReturn:
        raise DeadlineReached

    token, handler = _DEADLINE.set(deadline), None
    if has_alarm := hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread():
        handler = signal.signal(signal.SIGALRM, interrupt)
        timer = signal.setitimer(signal.ITIMER_REAL, max(deadline - time.time(), 0) + GRACE_SECONDS)
    try:
        yield
    finally:
        _DEADLINE.reset(token)
        if has_alarm:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)


@contextmanager
def enforce_timeout(minutes: float | None) -> Iterator[None]:
    """Raise `CommandTimeoutError` once `minutes` have passed, unless they are None or a deadline applies already."""
    if minutes is None or _DEADLINE.get() < math.inf:
        yield
        return
    try:
        with enforce_deadline(time.time() + 60 * minutes):
            yield
    except DeadlineReached:
        raise CommandTimeoutError(
            f"stopped after {minutes:g} minutes. Finished runs are stored, and the same command resumes"
        ) from None


@contextmanager
def suspend_deadline() -> Iterator[None]:
    """For a few steps that complete a finished run. The interruption after `GRACE_SECONDS` still applies."""
    token = _DEADLINE.set(math.inf)
    try:
        yield
    finally:
        _DEADLINE.reset(token)
