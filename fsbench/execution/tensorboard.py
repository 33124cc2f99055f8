"""Curves as TensorBoard event files. tensorboardX is optional, and is imported on first use."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ..records.schema import CurvePoint
from ..utils.errors import import_extra


def require_tensorboard() -> None:
    import_extra("tensorboardX", "tensorboard")


@contextmanager
def open_event_file(directory: Path, metric: str) -> Iterator[Callable[[CurvePoint], None]]:
    """Replace the event files in `directory` by a new one, and yield a function that appends a point to it."""
    from tensorboardX import RecordWriter
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary

    def write_point(point: CurvePoint) -> None:
        scalars = {"stage": point.stage} | point.get_series(metric)
        values = [Summary.Value(tag=tag, simple_value=x) for tag, x in scalars.items() if x is not None]
        event = Event(wall_time=time.time(), step=point.step, summary=Summary(value=values))
        writer.write(event.SerializeToString())
        writer.flush()

    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.glob("events.out.tfevents.*"):
        path.unlink(missing_ok=True)
    # Unlike `SummaryWriter`, it starts no thread, whose time would count as the run's.
    path = directory.resolve() / f"events.out.tfevents.{time.time_ns()}"
    with closing(RecordWriter(str(path))) as writer:
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        yield write_point
