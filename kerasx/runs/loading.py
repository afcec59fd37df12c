"""Reading a run from the folder that `Resume` keeps."""

import contextlib
import dataclasses
import datetime
import functools
import math
import os
import warnings
from typing import Any, NamedTuple

import keras

from kerasx._util import _checks, _paths
from kerasx._util._secrets import hidden
from kerasx._util._text import printable
from kerasx._util._types import State
from kerasx.runs import described, direction, latest, saves, viewing, weights
from kerasx.runs.encoding import Damaged
from kerasx.runs.folder import MEMBER, Folder

_MOST_SEARCHED, _MOST_NAMED = 30, 5


class Event(NamedTuple):
    """Something that happened in a run.

    Attributes:
        kind: Its type, such as `"resumed"` or `"best"`. Ctrl-C counts as `"interrupted"`, and a
            member of an ensemble that stops has a `"stopped"` of its own.
        epoch: The epoch in progress, counted from 0 as in the history.
        step: The optimizer's `iterations` by then. With several optimizers, it is the highest.
        message: What happened, in words.
    """

    kind: str
    epoch: int
    step: int
    message: str


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One checkpoint of a run. It can be used as a path, such as the `start_from` of `Resume`.

    Attributes:
        epoch: The epochs that were complete, which is the number in its file name.
        step: The updates that were done.
        time: When it was made, or None if an earlier release made it.
        path: The path or URL of its zip file.
    """

    epoch: int
    step: int
    time: datetime.datetime | None
    path: str

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"Checkpoint(epoch={self.epoch}, step={self.step}, path={hidden(self.path)!r})"


@dataclasses.dataclass(frozen=True, eq=False)
class SavedRun:
    """A run as `kerasx.runs.load` found it. It can be used as the path of its folder.

    Attributes:
        name: The folder as it was given, without the secrets of a URL.
        directory: Its absolute path, or its URL.
        status: `"running"`, `"interrupted"`, `"paused"`, `"stopped"` or `"finished"`.
        history: A dict of lists of one length: `"epoch"`, counted from 0, and each logged name.
            A value that an epoch did not log is NaN.
        events: The `Event`s, oldest first.
        settings: A flat dict for the latest job: the versions of the libraries, the values of
            kerasx's flags under `"--name"`, and the settings of `fit`, the layers, the optimizers
            and the callbacks.
        checkpoints: The `Checkpoint`s that are in the folder, oldest first.
        updated: When the run last wrote to the folder, or None if that was not recorded.
        members: For a run of `fit_sequentially`, the run of each member, by its index. The
            checkpoints are in those.
    """

    name: str
    directory: str
    status: str
    history: dict[str, list[Any]]
    events: list[Event]
    settings: dict[str, Any]
    checkpoints: list[Checkpoint]
    updated: datetime.datetime | None
    members: dict[int, "SavedRun"]
    _higher_is_better: dict[str, bool | None]
    _last: State  # The last value that was logged under each name, also if that was NaN.

    def __fspath__(self) -> str:
        return self.directory

    def __repr__(self) -> str:
        return f"<SavedRun {self.name!r}: {self.status}, {len(self.history['epoch'])} epochs>"

    def load_weights(self, model: keras.Model, which: str = "raw") -> None:
        """Puts the run's weights in a model, as they are in the folder now.

        The best file is found from any working directory, also after the folder was moved, with the
        file or without it. If an ensemble has no best weights of its own, each member gets its own
        best.

        Args:
            model: A built model of the run's architecture. It need not be compiled, and its
                optimizer is left as it is.
            which: `"raw"` for the weights after the last update in the newest checkpoint.
                `"averaged"` for their average there, from an averaging callback, the `Averaged`
                optimizer or `use_ema`. `"best"` for those of the best epoch, from the file of
                `SaveBest` or `ModelCheckpoint(save_best_only=True)`, or else from a callback with
                `restore_best_weights=True`.

        Raises:
            ValueError: If the run has no such weights, or they do not fit the model. The model is
                then unchanged.
        """
        if not isinstance(model, keras.Model):
            _checks.refuse("model", "a Keras model", model)
        _checks.choice("which", which, ("raw", "averaged", "best"))
        if not self.members:
            return weights.load([(self.directory, model)], which)
        models = list(getattr(model, "members", ()))
        if sorted(self.members) != list(range(len(models))):
            raise ValueError(
                f"{printable(self.name)} holds runs of the members {sorted(self.members)}, and "
                f"'{model.name}' has {len(models)} members. For one member, use "
                "`run.members[index].load_weights`."
            )
        weights.load([(self.members[i].directory, m) for i, m in enumerate(models)], which)


def load(directory: str | os.PathLike[str]) -> SavedRun:
    """Reads a run from the folder of its `Resume`.

    It needs no model and no data, takes no lock, and writes nothing. So it also reads a run that
    is training, up to its last complete epoch. It reads no weights until you call `load_weights`.

    Limits:

    - At a URL, what you read of a live run may lag by a second or two.
    - On a disk, a run is `"running"` while it holds the folder's lock. If a mount's locks do not
      reach other machines, a live run reads `"interrupted"` from those, so look at `updated`.
    - At a URL, on Windows and on a file system without locks, a run shows that it is alive by a
      write every 30 seconds. A killed one reads `"running"` for up to three minutes.
    - A job of `fit_sequentially` that is killed just between two members reads `"finished"` until
      it is run again.
    - Folders of earlier releases have no events, versions, flags or times, and `"averaged"` finds
      only the averages of callbacks there. One of format 1 never reads `"finished"`.

    Args:
        directory: The folder that was given to `Resume`: a path or an fsspec URL.

    Returns:
        A `SavedRun`, with `status`, `history`, `events`, `settings`, `checkpoints` and
            `load_weights(model, which)`. It does not follow a live run: load that again.

    Raises:
        ValueError: If the folder holds no run, or only damaged checkpoints.
        OSError: If the disk or the store fails, and retries have not helped.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x, resume = np.ones((8, 1)), kerasx.callbacks.Resume("runs/first")
        >>> for epochs in (2, 3):
        ...     _ = model.fit(x, x, batch_size=2, epochs=epochs, callbacks=[resume], verbose=0)
        >>> run = kerasx.runs.load("runs/first")
        >>> run.status, run.history["epoch"], run.settings["batch_size"]
        ('finished', [0, 1, 2], 2)
        >>> [(event.kind, event.epoch, event.step) for event in run.events]
        [('resumed', 2, 8)]
        >>> run.load_weights(keras.models.clone_model(model), "raw")
    """
    given = _paths.anywhere("directory", directory)
    name = directory.name if isinstance(directory, SavedRun) else hidden(given)
    folder = Folder(given if _paths.is_url(given) else os.path.abspath(given))
    if (run := _read(folder, name)) is None:
        raise ValueError(
            f"{printable(name)} holds no run of kerasx. {_advice(folder)}Name the folder that was "
            "given to `Resume`."
        )
    return run


def _read(folder: Folder, name: str) -> SavedRun | None:
    run = viewing.look(folder, functools.partial(_from_view, folder, name))
    if run is not None:
        return run
    numbers = (entry.removeprefix(MEMBER) for entry in folder.store.names() if MEMBER in entry)
    found = {
        index: _read(Folder(folder.store.join(own)), _paths.join(name, own))
        for index in sorted(int(n) for n in numbers if n.isascii() and n.isdigit())
        for own in [f"{MEMBER}{index}"]
    }
    members = {index: member for index, member in found.items() if member is not None}
    return _of_members(name, folder.store.path, members) if members else None


def _from_view(folder: Folder, name: str, view: viewing.View) -> SavedRun | None:
    if not (view.state or view.notes or view.is_live):
        return None
    rows: list[Any] = view.items("history")
    history, about = _columns(rows), view.about
    told = view.state.get("higher_is_better", {}) | about.get("higher_is_better", {})
    times = [part["time"] for part in (view.state, view.notes) if part and "time" in part]
    return SavedRun(
        name=name,
        directory=folder.store.path,
        status=view.status(),
        history=history,
        events=[Event(*event) for event in view.items("events")],
        settings=described.settings(about),
        checkpoints=_checkpoints(folder, view.names),
        updated=_moment(max(times, default=None)),
        members={},
        _higher_is_better={
            n: told.get(n, direction.is_better_when_higher(n, None)) for n in history
        },
        _last=latest.plain({n: value for _, logs in rows for n, value in logs.items()}),
    )


def _columns(rows: list[Any]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for _, logs in rows for name in logs if name != "epoch")
    columns = {n: [latest.plain(logs.get(n, math.nan)) for _, logs in rows] for n in names}
    return {"epoch": [epoch for epoch, _ in rows]} | columns


def _checkpoints(folder: Folder, names: list[str]) -> list[Checkpoint]:
    found: list[Checkpoint] = []
    for name in names:  # The newest first, which the run deletes last.
        path = folder.store.join(name)
        try:
            facts = saves.summary(folder.store, name)
        except FileNotFoundError:
            if not found:
                raise  # There is a newer one by now.
        except (Damaged, ValueError) as error:
            warnings.warn(f"{printable(hidden(path))} is damaged: {error}", stacklevel=2)
        else:
            found.append(Checkpoint(facts["epochs"], facts["step"], _moment(facts["time"]), path))
    return found[::-1]


def _moment(seconds: float | None) -> datetime.datetime | None:
    return None if seconds is None else datetime.datetime.fromtimestamp(seconds).astimezone()


def _of_members(name: str, directory: str, members: dict[int, SavedRun]) -> SavedRun:
    """The runs of `fit_sequentially` as one, with the names that joint training logs."""
    rows, higher, last = dict[int, State](), dict[str, bool | None](), State()
    for index, member in members.items():
        for key in member.history.keys() - {"epoch"}:
            higher[_of_member(key, index)] = member._higher_is_better[key]
            last[_of_member(key, index)] = member._last[key]
        for row, epoch in enumerate(member.history["epoch"]):
            own = {_of_member(k, index): v[row] for k, v in member.history.items() if k != "epoch"}
            rows[epoch] = rows.get(epoch, {}) | own
    statuses = {member.status for member in members.values()}
    order = "running", "interrupted", "paused", "finished", "stopped"
    return SavedRun(
        name=name,
        directory=directory,
        status=next(status for status in order if status in statuses),
        history=_columns(sorted(rows.items())),
        events=[
            event._replace(message=f"Member {index}: {event.message}")
            for index, member in members.items()
            for event in member.events
        ],
        settings=_shared_and_own({index: member.settings for index, member in members.items()}),
        checkpoints=[],
        updated=max(filter(None, (member.updated for member in members.values())), default=None),
        members=members,
        _higher_is_better=higher,
        _last=last,
    )


def _of_member(name: str, index: int) -> str:
    if name.startswith("learning_rate"):
        return f"{name}_member_{index}"
    return f"{'val_' * name.startswith('val_')}member_{index}_{name.removeprefix('val_')}"


def _shared_and_own(settings: dict[int, State]) -> State:
    """Each setting once if all members have the same value, and else once for each member."""
    found: State = {}
    for index, own in settings.items():
        for name, value in own.items():
            is_shared = all(other.get(name, value) == value for other in settings.values())
            found[name if is_shared else f"member {index}'s {name}"] = value
    return found


def _advice(folder: Folder) -> str:
    """What the folder holds in place of a run, if that may help."""
    store = folder.store
    if not _paths.is_url(store.path) and not os.path.isdir(store.path):
        return "It is a file. " if os.path.exists(store.path) else "There is no such folder. "
    inside = []
    for name in sorted(store.names())[:_MOST_SEARCHED]:
        with contextlib.suppress(OSError):
            other = Folder(store.join(name))
            inside += [printable(name)] * bool(other.saves() or other.has_members())
    return f"It has runs in folders such as {', '.join(inside[:_MOST_NAMED])}. " * bool(inside)
