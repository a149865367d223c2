"""A run's history as TensorBoard scalars."""

import contextlib
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter


def _scalars(tag: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for name, item in value.items():
            if name not in ("epoch", "count", "edges"):
                yield from _scalars(f"{tag}/{name}".lstrip("/"), item)
    elif value is not None:
        yield tag, float(np.mean(value))


class ScalarLog:
    """Writes in the caller's thread, so that a full disk is the caller's error."""

    def __init__(self, folder: Path):
        folder.mkdir(exist_ok=True)
        for stale in folder.glob("events.out.tfevents.*"):  # They may run past the checkpoint.
            stale.unlink()
        # Not tensorboardX's EventsWriter, whose `close` leaves the file open when the disk is full.
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
        self._writer, self._written = RecordWriter(str(folder / name)), 0
        self._write(file_version="brain.Event:2")

    def _write(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def catch_up(self, history: list[dict[str, Any]]) -> None:
        for record in history[self._written :]:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in _scalars("", record)]
            self._write(step=record["epoch"], summary=Summary(value=values))
        self._writer.flush()
        self._written = len(history)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Whatever could not be flushed has been reported.
            self._writer.close()
