"""Writes events for TensorBoard, on any backend, at a path or a URL."""

import secrets
import time
from pathlib import Path
from typing import Any

from kerasx._util import _files, _paths, _secrets, _urls


class Events:
    """The events in one folder. The folder is checked at once, and a file is made on first use."""

    def __init__(self, argument: str, folder: str) -> None:
        """`argument` is the name under which the user gave the folder."""
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError as error:
            raise ImportError(
                "Writing events needs TensorBoard. Run `pip install tensorboard`."
            ) from error
        # TensorBoard may know a kind of URL that fsspec does not, through TensorFlow.
        is_url = _paths.is_url(folder := folder.removeprefix("file://"))
        uploads = is_url and not _urls.why_unknown(folder)
        if uploads or not is_url:
            _paths.check_writable(argument, _paths.escaped(_paths.join(folder, "events")))
        self._event, self._folder = Event, folder
        self._open = _Uploads if uploads else lambda path: EventFileWriter(path, 1000)
        self._file: Any = None

    def write(self, step: int, values: list[dict[str, Any]]) -> None:
        """`values` have the fields of TensorBoard's `Summary.Value`."""
        if self._file is None:
            with _secrets.hiding(self._folder):
                self._file = self._open(self._folder)
        event = self._event(wall_time=time.time(), step=step, summary={"value": values})
        self._file.add_event(event)

    def flush(self) -> None:
        if self._file is not None:
            self._file.flush()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class _Uploads:
    """Writes a new file at each flush, since a store cannot append to one."""

    def __init__(self, folder: str) -> None:
        self._folder, self._records = folder, list[bytes]()

    def add_event(self, event: Any) -> None:
        self._records.append(event.SerializeToString())

    def flush(self) -> None:
        if self._records:
            seconds, rest = divmod(time.time_ns(), 10**9)  # TensorBoard reads files by their order.
            name = f"events.out.tfevents.{seconds}.{rest:09d}.{secrets.token_hex(4)}"
            _files.write(_paths.join(self._folder, name), self._fill)
            self._records = []

    close = flush

    def _fill(self, path: Path) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        with path.open("wb") as file:
            for record in self._records:
                RecordWriter(file).write(record)
