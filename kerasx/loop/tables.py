"""Keeps the file of a `CSVLogger` whole: with every column, and each epoch once.

By itself it keeps to the columns of its first row, and appends again what a resumed run repeats.
"""

import csv
import itertools
import os
import warnings
from pathlib import Path
from typing import Any

from keras.callbacks import CSVLogger

from kerasx._util import _files
from kerasx._util._patching import patched
from kerasx._util._types import State
from kerasx.loop.order import overrides
from kerasx.loop.run import Run

Row = dict[Any, str]
_MOST_NOTED = 1000
_PLACE = ""  # The key of a noted row's place in its file. An equal row before it is another run's.
_JOURNAL = "appended-rows.json"


class Table:
    """The file of a `CSVLogger` that has had `on_train_begin`."""

    def __init__(self, logger: CSVLogger, run: Run) -> None:
        self._logger, self._run, self._path = logger, run, os.fspath(logger.filename)
        self._is_ours = os.path.isfile(self._path)
        header, rows = self._read()
        self._is_ours &= header[:1] in ([], ["epoch"])  # Another kind of table is left alone.
        self._journal = run.root.journal if logger.append and self._is_ours else None
        run.cleanup.enter_context(patched(logger, append_header=logger.append_header))
        # After an error the logger gets no `on_train_end`.
        run.cleanup.callback(lambda: logger.csv_file and logger.csv_file.close())
        logger.keys = logger.writer = None  # Older Keras keeps those of the last fit.
        if repeated := self._repeated(rows):
            self._rewrite(header, [row for i, row in enumerate(rows) if i not in repeated])
        noted = self._noted()
        if (kept := [cells for cells in noted if int(cells["epoch"]) <= run.latest[0]]) != noted:
            self._note(kept)
        self._rows = len(rows) - len(repeated)
        if header[:1] == ["epoch"]:
            logger.keys = header[1:]
        if not logger.append or (self._is_ours and not rows):
            for epoch, logs in run.history:
                self.write(epoch, dict(logs))

    def write(self, epoch: int, logs: State) -> None:
        logger, run = self._logger, self._run
        if logger.keys is None and overrides(logger, ["on_epoch_end"], CSVLogger):
            pass  # A subclass may add columns of its own.
        elif logger.keys is None:
            # Later columns are predicted, since they cannot be added to a remote file.
            names = set(logs) | {name for name in run.optional_logs if not name.endswith("_")}
            if run.arguments.has_validation and not any(name.startswith("val_") for name in logs):
                names |= {f"val_{n}" for n in names if not n.startswith(("learning_rate", "val_"))}
            logger.keys = sorted(names)
        elif self._is_ours and not set(logs) <= {"epoch", *logger.keys}:
            logger.keys = sorted({*logs, *logger.keys} - {"epoch"})
            self._rewrite(["epoch", *logger.keys], self._read()[1])
        if self._journal is not None:
            self._note([*self._noted(), _cells(epoch, logs) | {_PLACE: str(self._rows)}])
        self._rows += 1
        logger.on_epoch_end(epoch, logs)

    def _read(self) -> tuple[list[str], list[Row]]:
        if not self._is_ours:
            return [], []
        with open(self._path, newline="") as file:
            reader = csv.DictReader(file, delimiter=self._logger.sep)
            return list(reader.fieldnames or ()), list(reader)

    def _rewrite(self, header: list[str], rows: list[Row]) -> None:
        logger, keys = self._logger, self._logger.keys
        logger.csv_file.close()
        # Cells beyond the header, as an earlier run with more columns leaves, stand under None.
        cells = [[*(row.get(name) or "NA" for name in header), *row.get(None, ())] for row in rows]

        def fill(path: Path) -> None:
            with path.open("w", newline="") as file:
                csv.writer(file, delimiter=logger.sep).writerows([header, *cells])

        _files.write(os.path.realpath(self._path), fill)
        with patched(logger, append=True):
            CSVLogger.on_train_begin(logger)
        logger.keys, logger.writer = keys, None

    def _repeated(self, rows: list[Row]) -> set[int]:
        """The indices of the rows written after the last checkpoint, which will be repeated."""
        found: set[int] = set()
        first = self._run.latest[0] + 1
        if self._journal and _JOURNAL in self._journal.names() and not self._notes():
            return self._repeated_without_notes(rows, first)
        # Under any path, since the folder may have been copied or moved.
        for cells in itertools.chain.from_iterable(self._notes().values()):
            if int(cells["epoch"]) >= first:
                places = range(int(cells.pop(_PLACE, 0)), len(rows))
                found.update([i for i in places if cells.items() <= rows[i].items()][:1])
        return found

    def _repeated_without_notes(self, rows: list[Row], first: int) -> set[int]:
        """The rows that go on, epoch by epoch, from that of the checkpoint's last epoch."""
        last = _cells(*self._run.latest).items()
        if places := [index for index, row in enumerate(rows) if last <= row.items()]:
            later = enumerate(rows[places[-1] + 1 :])
            own = itertools.takewhile(lambda pair: pair[1]["epoch"] == str(first + pair[0]), later)
            return {places[-1] + 1 + offset for offset, _ in own}
        if any(row["epoch"] == str(first) for row in rows):
            warnings.warn(
                f"{_JOURNAL} in the folder of `Resume` is damaged, so kerasx cannot tell which "
                f"rows of {self._path} are this run's. Those from epoch {first} on may be there "
                "twice.",
                stacklevel=2,
            )
        return set()

    def _noted(self) -> list[Row]:
        return self._notes().get(os.path.realpath(self._path), [])

    def _note(self, rows: list[Row]) -> None:
        if self._journal is not None:
            notes = self._notes() | {os.path.realpath(self._path): rows[-_MOST_NOTED:]}
            self._journal.write_notes(_JOURNAL, notes)

    def _notes(self) -> dict[str, list[Row]]:
        return self._journal.read_notes(_JOURNAL) if self._journal else {}


def _cells(epoch: int, logs: State) -> Row:
    """The cells by which an epoch's row is known."""
    cells = {name: str(value) for name, value in logs.items() if type(value) is float}
    return cells | {"epoch": str(epoch)}
