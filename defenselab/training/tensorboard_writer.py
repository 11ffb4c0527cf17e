"""TensorBoard logs, written without importing TensorFlow."""

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class TensorBoardWriter:
    """Each start of a run writes its own file, so that a record truncated by a crash corrupts no later one."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / f"events.out.tfevents.{time.time_ns()}"

    def write_scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as stream:
            RecordWriter(stream).write(event.SerializeToString())
