"""The files that a callback writes. It changes none that another run or an earlier fit wrote."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

import keras

from kerasx import _files, _paths, _stamps, _stores
from kerasx._keras.fit import restored_epoch
from kerasx._secrets import hidden
from kerasx._types import State
from kerasx.fitting.callback import Callback
from kerasx.fitting.order import Later
from kerasx.state import owners
from kerasx.state.folder import Folder

_PICTURES, _MOST_PICTURES = "pictures.json", 1000
_TAKEN = (
    "{callback} would overwrite {path}, which another run or an earlier `fit` wrote. Pass another "
    "`{argument}`, or `overwrite=True` to replace it. To continue a run, use `Resume` or "
    "`initial_epoch`."
)


class Files:
    """The files that one path argument names, for the length of a fit.

    Each file has a stamp that names its owner. Make this in the callback's `_check`: it refuses
    a path that is taken before anything is trained or written. Only the chief touches files.

    Args:
        callback: Has the attribute `overwrite`.
        argument: The name of the path argument, for messages.
        template: The path of the files, with any fields.
        kind: What the files hold. It is stored, and tells apart the callbacks of one run.
        belongs: Given a stamp of this run, and whether it is of this fit, returns whether the
            callback may replace that file. By default it may if it is of this fit.
    """

    def __init__(
        self,
        callback: Callback,
        argument: str,
        template: str,
        kind: str,
        belongs: Callable[[State, bool], bool] = lambda stamp, same_fit: same_fit,
    ) -> None:
        self._run = run = callback._run
        self._name, self._overwrite = type(callback).__name__, callback.overwrite
        self._argument, self._template, self._kind = argument, template, kind
        self._belongs, self._past = belongs, owners.past_of(run.call.model)
        place = template if _paths.is_url(template) else os.path.realpath(template)
        if (other := run.root.writers.setdefault(place, callback)) is not callback:
            raise ValueError(
                f"{type(other).__name__} and {self._name} would both write {hidden(template)}. "
                f"Pass another `{argument}` to one of them."
            )
        if run.is_chief:
            _paths.check_writable(argument, template)
            run.root.defer(self._find_owner, Later.CHANGE)  # After `Resume` has had its say.
            run.root.defer(self._refuse_taken, Later.REFUSE)

    def own(self) -> dict[str, State]:
        """The stamps of the existing files that are the callback's own, by path."""
        stamps = {path: self.own_stamp(path) for path in _stores.existing(self._template)}
        return {path: stamp for path, stamp in stamps.items() if stamp is not None}

    def own_stamp(self, path: str) -> State | None:
        """The stamp of the file at `path`, if there is one and it is the callback's own."""
        stamp = self._stamp_of(path)
        return stamp if stamp is not None and self._is_own(path, stamp) else None

    def is_of_run(self, stamp: State) -> bool:
        """Whether a callback of this kind wrote it, in this run or in a copy of it."""
        same_kind = stamp.get("kind", self._kind) == self._kind
        return same_kind and stamp.get("run", "") == self._run.call.owner().run

    def write(self, path: str, fill: Callable[[Path], object], **facts: object) -> None:
        """Replaces the file atomically by what `fill` writes. Its stamp holds `facts` too."""
        if not (run := self._run).is_chief:
            return
        self._refuse_if_taken(path)  # A run that started at the same time may have taken it.
        run.call.before_writing()
        stamp = run.call.owner()._asdict() | {"kind": self._kind, "epoch": run.latest[0] + 1}
        stamp |= {"folder": self._way_to_folder(path)} | facts
        with _files.replacing(path) as partial:
            fill(partial)
            if _stamps.can_hold(path):
                _stamps.write(partial, stamp)
            else:
                self._note_picture(partial.read_bytes(), stamp)

    def save_model(self, model: keras.Model, path: str, **facts: object) -> None:
        """Saves the model, or its weights alone for a `.weights.h5` path."""
        save = model.save if path.endswith(".keras") else model.save_weights
        self.write(path, lambda partial: save(str(partial)), **facts)

    def delete(self, path: str) -> None:
        """Deletes the file, if it is the callback's own."""
        if self._run.is_chief and self.own_stamp(path) is not None:
            _files.delete(path)

    def _stamp_of(self, path: str) -> State | None:
        if _stamps.can_hold(path):
            return _stamps.read(path)
        content = _stores.at(os.path.dirname(path)).read(os.path.basename(path))
        return self._past.pictures.get(hashlib.sha256(content).hexdigest(), {}) if content else None

    def _note_picture(self, content: bytes, stamp: State) -> None:
        pictures = self._past.pictures | {hashlib.sha256(content).hexdigest(): stamp}
        self._past.pictures = dict(list(pictures.items())[-_MOST_PICTURES:])
        if (journal := self._run.root.journal) is not None:
            with journal.writing(_PICTURES) as file:
                file.write(json.dumps(self._past.pictures).encode())

    def _find_owner(self) -> None:
        """Has a loaded model that goes on at some epoch be the run that wrote the earlier files."""
        call, journal = self._run.call, self._run.root.journal
        owner, first = call.owner(), call["initial_epoch"] or restored_epoch(call.model)
        if not _stamps.can_hold(self._template):
            self._past.pictures |= json.loads((journal and journal.read(_PICTURES)) or "{}")
        elif call.is_new_run and first:
            stamps = list(filter(None, map(_stamps.read, _stores.existing(self._template))))
            runs = {stamp["run"] for stamp in stamps}
            if len(runs) == 1 and (last := max(stamps, key=lambda s: s["epoch"]))["epoch"] <= first:
                call.set_owner(owner._replace(run=last["run"], fit=last["fit"]))

    def _refuse_taken(self) -> None:
        call = self._run.call
        first = max(call.epoch, restored_epoch(call.model))
        for path, epoch in _stores.existing(self._template).items() if call.has_epochs_left else ():
            if epoch is None or first < epoch <= (call["epochs"] or epoch):
                self._refuse_if_taken(path)

    def _refuse_if_taken(self, path: str) -> None:
        stamp = None if self._overwrite else self._stamp_of(path)
        if stamp is not None and not self._is_own(path, stamp):
            names = {"callback": self._name, "argument": self._argument}
            raise ValueError(_TAKEN.format(path=hidden(path), **names))

    def _is_own(self, path: str, stamp: State) -> bool:
        return (
            self.is_of_run(stamp)
            and self._belongs(stamp, stamp.get("fit", "") == self._run.call.owner().fit)
            and not self._is_of_twin(path, stamp)
        )

    def _is_of_twin(self, path: str, stamp: State) -> bool:
        """Whether the file belongs to a copy of this run's folder, which has the same tokens."""
        way = stamp.get("folder") if stamp.get("call") == self._run.call.owner().call else None
        if way is None or self._way_to_folder(path) in (None, way):
            return False
        theirs = os.path.join(os.path.dirname(os.path.realpath(path)), way)
        return bool(Folder(os.path.normpath(theirs)).saves())

    def _way_to_folder(self, path: str) -> str | None:
        """The path from a file to the folder of `Resume`, if there is one and both are local."""
        journal = self._run.root.journal
        if journal is None or _paths.is_url(journal.path) or _paths.is_url(path):
            return None
        here, there = os.path.dirname(os.path.realpath(path)), os.path.realpath(journal.path)
        same_drive = os.path.splitdrive(here)[0] == os.path.splitdrive(there)[0]
        return os.path.relpath(there, here) if same_drive else None
