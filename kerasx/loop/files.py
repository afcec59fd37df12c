"""The files that a callback writes. It changes none that another run or an earlier fit wrote."""

import hashlib
import os
import posixpath
import zlib
from collections.abc import Callable
from pathlib import Path

import keras

from kerasx._keras.fit import restored_epoch
from kerasx._util import _files, _paths
from kerasx._util._secrets import hidden, split_login
from kerasx._util._types import State
from kerasx.loop.callback import Callback
from kerasx.loop.order import Later
from kerasx.runs import experiment, owners, reading, stamps, stores
from kerasx.runs.folder import Folder

_PICTURES, _MOST_PICTURES = "pictures.json", 1000
_MOST_EARLIER = 100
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
        belongs: Is given a file of this model's training, by its path and stamp, and whether this
            fit continues the one that wrote it. Returns whether the callback may replace it.
    """

    def __init__(
        self,
        callback: Callback,
        argument: str,
        template: str,
        kind: str,
        belongs: Callable[[str, State, bool], bool] = lambda path, stamp, continues: continues,
    ) -> None:
        self._run = run = callback._run
        self._name, self._overwrite = type(callback).__name__, callback.overwrite
        self._argument, self._template, self._kind = argument, template, kind
        self._belongs, self._past = belongs, owners.past_of(run.root.model)
        if (other := run.root.writers.setdefault(_paths.real(template), callback)) is not callback:
            raise ValueError(
                f"{type(other).__name__} and {self._name} would both write {hidden(template)}. "
                f"Pass another `{argument}` to one of them."
            )
        if run.is_chief:
            _paths.check_writable(argument, template)
            run.root.defer(self._find_owner, Later.CHANGE)  # After `Resume` has had its say.
            run.root.defer(self._refuse_taken, Later.REFUSE)

    def stamps(self) -> dict[str, State]:
        """The stamps of all existing files, by path."""
        found = {path: self.stamp_of(path) for path in stores.existing(self._template)}
        return {path: stamp for path, stamp in found.items() if stamp is not None}

    def is_of_model(self, stamp: State) -> bool:
        """Whether a callback of this kind wrote it, in this fit, an earlier one, or a copy."""
        owner, token = self._run.root.owner(), stamp.get("fit", owners.UNSTAMPED)
        return stamp.get("kind", self._kind) == self._kind and token in (
            owner.token,
            *owner.earlier,
        )

    def is_of_later_stage(self, stamp: State) -> bool:
        """Whether a later fit of the model wrote it, as a restarted script finds in its first."""
        is_later = self._run.root.owner().token in stamp.get("earlier", ())
        return is_later and stamp["kind"] == self._kind and not self._run.root.has_epochs_left

    def write(self, path: str, fill: Callable[[Path], object], **facts: object) -> None:
        """Replaces the file atomically by what `fill` writes. Its stamp holds `facts` too."""
        if not (run := self._run).is_chief:
            return
        self._refuse_if_taken(path)  # A run that started at the same time may have taken it.
        run.root.before_writing()
        owner = run.root.owner()
        stamp: State = {"fit": owner.token, "earlier": owner.earlier[-_MOST_EARLIER:]}
        stamp |= {"kind": self._kind, "epoch": run.latest[0] + 1, "shapes": self._shapes()}
        stamp |= {"folder": self._way_to_folder(path)} | facts

        def fill_and_stamp(partial: Path) -> None:
            fill(partial)
            if stamps.can_hold(path):
                stamps.write(partial, stamp)
            else:
                self._note_picture(partial.read_bytes(), stamp)

        _files.write(path, fill_and_stamp)

    def save_model(self, model: keras.Model, path: str, **facts: object) -> None:
        """Saves the model, or its weights alone for a `.weights.h5` path."""
        save = model.save if path.endswith(".keras") else model.save_weights
        self.write(path, lambda partial: save(str(partial)), mark=experiment.mark(model), **facts)

    def delete(self, path: str) -> None:
        """Deletes the file, if it is the callback's own."""
        stamp = self.stamp_of(path) if self._run.is_chief else None
        if stamp is not None and self.is_own(path, stamp):
            _files.delete(path)

    def refuse(self, path: str) -> None:
        """Raises for a file that is not the callback's own, unless it may overwrite those."""
        if not self._overwrite:
            names = {"callback": self._name, "argument": self._argument}
            raise ValueError(_TAKEN.format(path=hidden(path), **names))

    def _shapes(self) -> int:
        return zlib.crc32(repr([tuple(w.shape) for w in self._run.model.weights]).encode())

    def stamp_of(self, path: str) -> State | None:
        """It is empty for a file without a stamp, and None if there is no file."""
        if stamps.can_hold(path):
            return stamps.read(path)
        content = reading.content(path)
        return self._past.pictures.get(hashlib.sha256(content).hexdigest(), {}) if content else None

    def _note_picture(self, content: bytes, stamp: State) -> None:
        pictures = self._past.pictures | {hashlib.sha256(content).hexdigest(): stamp}
        self._past.pictures = dict(list(pictures.items())[-_MOST_PICTURES:])
        if (journal := self._run.root.journal) is not None:
            journal.write_notes(_PICTURES, self._past.pictures)

    def _find_owner(self) -> None:
        """Adopts the files of earlier epochs, for a loaded model that goes on at a later one."""
        root, journal = self._run.root, self._run.root.journal
        owner, restored = root.owner(), restored_epoch(root.model)
        # `BackupAndRestore` saves after the other callbacks, and so may be an epoch behind.
        first = restored + 1 if restored else root.arguments["initial_epoch"]
        if not stamps.can_hold(self._template):
            self._past.pictures |= journal.read_notes(_PICTURES) if journal else {}
        elif root.is_new_owner and first and (found := list(filter(None, self.stamps().values()))):
            last = max(found, key=lambda stamp: stamp["epoch"])
            if last["epoch"] <= first and last["shapes"] == self._shapes():
                earlier = [*last["earlier"], last["fit"]]
                root.set_owner(owner._replace(earlier=earlier, continued=len(earlier)))

    def _refuse_taken(self) -> None:
        root = self._run.root
        first = max(root.epoch, restored_epoch(root.model))
        for path, epoch in stores.existing(self._template).items() if root.has_epochs_left else ():
            if epoch is None or first < epoch <= (root.arguments["epochs"] or epoch):
                self._refuse_if_taken(path)

    def _refuse_if_taken(self, path: str) -> None:
        stamp = None if self._overwrite else self.stamp_of(path)
        if stamp is not None and not self.is_own(path, stamp):
            self.refuse(path)

    def is_own(self, path: str, stamp: State) -> bool:
        owner, name = self._run.root.owner(), os.path.basename(self._template)
        if (
            not stamp
            and name.endswith(_paths.MODEL_SUFFIXES)
            and name not in (owner.unstamped or ())
        ):
            return False
        return (
            self.is_of_model(stamp)
            and self._belongs(path, stamp, owner.continues(stamp.get("fit", owners.UNSTAMPED)))
            and not self._is_of_twin(path, stamp)
        )

    def _is_of_twin(self, path: str, stamp: State) -> bool:
        """Whether the file belongs to a copy of this run's folder, which has the same token."""
        way = stamp.get("folder") if stamp.get("fit") == self._run.root.owner().token else None
        if way is None or self._way_to_folder(path) in (None, way):
            return False
        store, inside = _split(path)
        return bool(Folder(store + posixpath.normpath(f"{inside}/../{way}")).saves())

    def _way_to_folder(self, path: str) -> str | None:
        """The path from a file to the folder of `Resume`, if both are in one store."""
        if (journal := self._run.root.journal) is None:
            return None
        (store, here), (other, there) = _split(path), _split(journal.path)
        return posixpath.relpath(there, posixpath.dirname(here)) if store == other else None


def _split(path: str) -> tuple[str, str]:
    """The bucket of a URL or the drive of a path, and the absolute path in it."""
    if _paths.is_url(path):
        start, rest = split_login(path)
        bucket, _, inside = rest.partition("/")
        return start + bucket, f"/{inside}"
    drive, inside = os.path.splitdrive(os.path.realpath(path))
    return drive, inside.replace(os.sep, "/")
