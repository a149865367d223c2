"""A run's history as TensorBoard scalars."""

import contextlib
import socket
import time
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from adacal_jax.methods.strength import strength_components
from adacal_jax.training.history import Epoch


def _scalars(record: Epoch) -> dict[str, float]:
    """Returns an epoch's numbers by TensorBoard tag, such as `val/ece`.

    A strength is the amount of regularisation, such as the label-smoothing factor. Its tag is `strength`, or
    `strength/PART` for each part of a method that combines several regularisers.
    """
    scalars = {"train_loss": record["train_loss"], "seconds": record["seconds"]}
    scalars |= {f"val/{name}": value for name, value in record["val"].items() if name != "count"}
    for part_name, strengths in strength_components(record["strength"]).items():
        tag = "/".join(["strength", *part_name.split()])  # "" gives "strength", and "a b" "strength/a/b".
        scalars[tag] = float(strengths.mean())  # There may be one for each class or confidence bin.
    return scalars


class ScalarLog:
    """A TensorBoard event file. It writes synchronously, so that a full disk raises in the caller."""

    def __init__(self, folder: Path):
        folder.mkdir(exist_ok=True)
        # Avoid tensorboardX's writers: on a full disk SummaryWriter hangs, and EventsWriter leaks its file.
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{time.time_ns()}"
        self._writer = RecordWriter(str(folder / name))
        self._epochs_written = 0
        self._write_event(file_version="brain.Event:2")  # The header of an event file.
        # START makes TensorBoard discard earlier files' events, which may go beyond the checkpoint.
        self._write_event(step=0, session_log=SessionLog(status=SessionLog.START))

    def _write_event(self, **fields: object) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def catch_up(self, history: list[Epoch]) -> None:
        """Writes the epochs of `history` that have not been written yet."""
        for record in history[self._epochs_written :]:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in _scalars(record).items()]
            self._write_event(step=record["epoch"], summary=Summary(value=values))
        self._writer.flush()
        self._epochs_written = len(history)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A failed flush has already raised in `catch_up`.
            self._writer.close()
