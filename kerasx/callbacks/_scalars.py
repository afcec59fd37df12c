"""Writes scalars for TensorBoard, on any backend."""

import time
from collections.abc import Mapping
from typing import Any

from kerasx._util import _paths, _secrets


class Scalars:
    """An event file in `folder`. The folder is checked at once, and the file made on first use."""

    def __init__(self, folder: str) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError as error:
            raise ImportError(
                "Writing scalars needs TensorBoard. Run `pip install tensorboard`."
            ) from error
        if "://" not in folder:
            _paths.check_writable("log_dir", f"{folder}/events")
        self._event, self._open = Event, lambda: EventFileWriter(folder, max_queue_size=1000)
        self._folder = folder
        self._file: Any = None

    def write(self, step: int, values: Mapping[str, float]) -> None:
        event = self._event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        if self._file is None:
            with _secrets.hiding(self._folder):
                self._file = self._open()
        self._file.add_event(event)

    def flush(self) -> None:
        if self._file is not None:
            self._file.flush()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
