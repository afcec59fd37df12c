"""A checkpoint of the best epoch."""

import contextlib
import functools
import math
import os
import shutil
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kerasx._util import _checks, _paths, _retries, _variables
from kerasx._util._config import register
from kerasx._util._secrets import hidden
from kerasx._util._types import Logs, State
from kerasx.callbacks.monitoring import Monitoring
from kerasx.loop import events
from kerasx.loop.files import Files
from kerasx.loop.order import Later
from kerasx.runs import encoding, migrations, reading, settings, stamps


class _Saved(NamedTuple):
    """One file, and the epoch that it holds. The epoch counts from 1, and is 0 if unknown."""

    cost: float
    epoch: int
    path: str


@register
class SaveBest(Monitoring):
    """Saves a checkpoint of the model whenever a metric is the best so far.

    Use it in place of `keras.callbacks.ModelCheckpoint(save_best_only=True)`. The file is replaced
    atomically, so a crash during the write leaves the previous checkpoint intact. An epoch
    without a value of the metric is never saved, and NaN and infinity are never the best. With
    an averaging callback in the list, the checkpoint holds the averaged weights.

    Each file records its run and its score. So a resumed run, or a second `fit` of the same model,
    replaces a file only by a better one, and the file of another run is never replaced or deleted.
    If the best file of a resumed run or a branch is gone, it is written again if the checkpoint
    holds those very weights. Otherwise it warns, and keeps the best of those that remain. It also
    warns if `fit` ends with nothing saved because no value was finite.

    Args:
        filepath: A path or fsspec URL that ends in `.keras`, or in `.weights.h5` for the weights
            alone. It may hold fields such as `{epoch:03d}`, counted from 1, and `{val_loss:.3f}`.
        monitor: The name of the metric in the epoch's logs. An epoch without a value, as under
            `validation_freq`, is skipped.
        mode: `"min"` if lower values are better, `"max"` if higher ones are, or `"auto"` to
            infer that from the metric or its name.
        keep: Keeps the checkpoints of this many best epochs, and deletes the others that this
            run has written. Above 1, `filepath` needs a field, so that the names differ. By
            default each new best is saved, and nothing is deleted.
        verbose: 1 prints a line for each checkpoint, and 0 prints nothing.
        overwrite: Whether it may replace the file of another run.

    Attributes:
        best_epoch: The epoch of the best value, counted from 1, or None if there is none yet.

    Raises:
        ValueError: If an argument is out of range. During `fit`, if `monitor` is not logged or
            is not one number, or if `mode="auto"` cannot infer its direction.
            Also if `filepath` has another ending, or lacks the field that `keep` needs. From
            `fit`, before training, if `filepath` names the file of another run, or if a finished
            run's best file is gone.

    Examples:
        The validation loss is lowest in epoch 2, and next lowest in epoch 3.

        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile(keras.optimizers.SGD(1.0), "mae")
        >>> x = np.ones((1, 1))
        >>> best = kerasx.callbacks.SaveBest("epoch-{epoch}.keras", keep=2)
        >>> history = model.fit(
        ...     x, 9 * x, validation_data=(x, 2.2 * x), epochs=4, callbacks=[best], verbose=0
        ... )
        >>> best.best_paths
        ['epoch-2.keras', 'epoch-3.keras']
    """

    _TRANSIENT = (*Monitoring._TRANSIENT, "_files")
    _files: Files
    _kept: list[_Saved]
    # The best cost of the epochs so far. After a kill, a file may hold that of a later epoch.
    _lowest = math.inf
    # The cost of the last new best and the checksum of its weights, to know them in a checkpoint.
    _checksum: Sequence[float] = ()

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        monitor: str = "val_loss",
        *,
        mode: str = "auto",
        keep: int | None = None,
        verbose: int = 0,
        overwrite: bool = False,
    ) -> None:
        super().__init__(monitor, mode, verbose)
        self.filepath = _paths.template("filepath", filepath, _paths.MODEL_SUFFIXES)
        self.keep = None if keep is None else _checks.integer("keep", keep, at_least=1)
        if (self.keep or 1) > 1 and not _paths.fields(self.filepath):
            rule = f"a path with a field such as {{epoch}}, to keep {keep} files"
            _checks.refuse("filepath", rule, filepath)
        self.overwrite = _checks.boolean("overwrite", overwrite)
        self._reset()

    @property
    def best_paths(self) -> list[str]:
        """The paths of the kept checkpoints, best first. Without `keep`, only the best one."""
        return [saved.path for saved in self._kept]

    @property
    def best_epoch(self) -> int | None:
        return (self._kept[0].epoch or None) if self._kept else None

    def get_state(self) -> State:
        files = [saved._replace(path=hidden(saved.path)) for saved in self._kept]
        return {"files": files, "lowest": self._lowest, "checksum": list(self._checksum)}

    def set_state(self, state: State) -> None:
        self._kept = [_Saved(*saved) for saved in migrations.best_files(state)]
        self._lowest = state.get("lowest", math.inf)
        self._checksum = state.get("checksum", ())

    def on_train_end(self, logs: Logs = None) -> None:
        if self._seen and not self._kept and self._run.is_chief:
            warnings.warn(
                f"SaveBest has saved nothing to {hidden(self.filepath)}, since every value of "
                f"{self.monitor!r} was NaN or infinite. Check the data that it is computed on.",
                stacklevel=2,
            )

    def _reset(self) -> None:
        self._kept, self._lowest, self._checksum = [], math.inf, ()

    def _continues(self) -> bool:
        # As `ModelCheckpoint`, it also keeps its best in a fit that begins at epoch 0 again.
        return self._has_same_loss() if self._host is self._run.model else super()._continues()

    def _check(self) -> None:
        super()._check()
        self._data = settings.of_scored_data(self._run.arguments.complete(), self.monitor)
        _variables.check_whole("SaveBest", self.model.weights)
        self._files = Files(self, "filepath", self.filepath, "best", self._may_replace)
        self._run.root.defer(self._take_stock, Later.SAVE)

    def _needed_logs(self) -> set[str]:
        return {self.monitor, *_paths.fields(self.filepath)}

    def _on_cost(self, cost: float, epoch: int, logs: State) -> None:
        path = self._run.path("filepath", self.filepath, epoch, logs)
        ahead = [saved.path for saved in self._kept if saved.cost <= cost]
        if cost < self._lowest or not (ahead or math.isnan(cost)):
            self._lowest, self._checksum = cost, (cost, _variables.fingerprint(self.model))
            events.best(self._run, self.monitor, logs[self.monitor])
        if math.isnan(cost) or len(ahead) >= (self.keep or 1) or path in ahead:
            return
        new = _Saved(cost, epoch + 1, path)
        self._files.save_model(self.model, path, **self._facts(new))
        self._rank([new, *(saved for saved in self._kept if saved.path != path)])
        self._say(epoch, f"saves {self.monitor}={logs[self.monitor]:.5g} to {path}")

    def _rank(self, files: list[_Saved]) -> None:
        ranked = sorted(files)
        for saved in ranked[self.keep :] if self.keep and self._run.has_epochs_left else ():
            self._files.delete(saved.path)
        self._kept = ranked[: self.keep or 1]

    def _facts(self, saved: _Saved) -> State:
        return {"epoch": saved.epoch, "cost": saved.cost, "measure": self._measure()}

    def _measure(self) -> list[object]:
        """What must be the same for two costs to be compared."""
        model, sign = self.model, None
        with contextlib.suppress(ValueError):  # It is raised with the first value.
            sign = self._monitor.sign(model)
        loss = settings.of_loss(model) if "loss" in self.monitor else None
        return [self.monitor, sign, zlib.crc32(ascii((loss, self._data)).encode())]

    def _may_replace(self, path: str, stamp: State, continues: bool) -> bool:
        return continues or path in self.best_paths or stamp.get("measure") == self._measure()

    def _take_stock(self) -> None:
        """Goes by the files on disk. They may be ahead of a checkpoint, moved, or lost."""
        if self._run.is_chief:
            self._find_files()
        if (workers := self._run.workers).count > 1:
            chiefs = encoding.unseal(workers.bytes_of(encoding.seal(self._kept))[0])
            self._kept = [_Saved(*saved) for saved in chiefs]
        earlier = [saved.cost for saved in self._kept if saved.epoch <= self._run.root.epoch]
        self._lowest = min([self._lowest, *earlier])

    def _find_files(self) -> None:
        files, measure = self._files, self._measure()
        there = files.stamps()
        later = {path: stamp for path, stamp in there.items() if files.is_of_later_stage(stamp)}
        known = later | {path: stamp for path, stamp in there.items() if files.is_own(path, stamp)}
        found = {
            path: _Saved(stamp["cost"], stamp["epoch"], path)
            for path, stamp in known.items()
            if stamp.get("measure") == measure
        }
        for saved in self._kept:
            path = self._present_path(saved)
            if path is None or path in found:
                continue
            if _holds(known.get(path), saved) or (path not in known and self._fetch(saved, path)):
                found[path] = saved._replace(path=path)
        if (
            self._kept
            and not later
            and all(saved.cost > self._kept[0].cost for saved in found.values())
        ):
            best, path = self._kept[0], self._present_path(self._kept[0])
            if path is None or path in there or not self._is_in_model(best):
                self._report_loss(best)
            else:
                files.save_model(self.model, path, **self._facts(best))
                found[path] = best._replace(path=path)
        self._rank(list(found.values()))

    def _is_in_model(self, saved: _Saved) -> bool:
        """Whether the model holds the weights of that file, as after a checkpoint of its epoch."""
        return [*self._checksum] == [saved.cost, _variables.fingerprint(self.model)]

    def _present_path(self, saved: _Saved) -> str | None:
        if saved.epoch and _paths.fields(self.filepath) <= {"epoch"}:
            return _paths.filled("filepath", self.filepath, {"epoch": saved.epoch})
        return _paths.moved(saved.path, self.filepath)

    def _fetch(self, saved: _Saved, path: str) -> bool:
        """Copies a file that is still where an earlier `filepath` put it. Returns whether it is."""
        has_lost_login = "***" in saved.path
        if has_lost_login or Path(saved.path).suffix != Path(path).suffix:
            return False
        try:
            stamp = stamps.read(saved.path)
        except OSError as error:
            if self.overwrite:  # The run may have left that store for good.
                return False
            # Going on would take the file for lost, and the next checkpoint would forget it.
            advice = "Run again once it can be read. To do without it, pass `overwrite=True`."
            raise _retries.reworded(error, f"{error.strerror or error}. {advice}") from error
        # Its very score tells the file of a run that this one has started from.
        if not (
            _holds(stamp, saved)
            and ("cost" in (stamp or {}) or self._files.is_of_model(stamp or {}))
        ):
            return False
        self._files.write(path, functools.partial(_copy, saved.path), **self._facts(saved))
        return True

    def _report_loss(self, best: _Saved) -> None:
        was, path = hidden(best.path), hidden(self._present_path(best) or self.filepath)
        lost = f"The best model of this run, that of epoch {best.epoch}, is not at {was} any more"
        lost += f", so it cannot be copied to {path}" * (path != was)
        if not self._run.has_epochs_left:
            raise ValueError(
                f"{lost}, and no epoch is left to train. Put the file at {path}, or train further."
            )
        warnings.warn(
            f"{lost}. SaveBest goes on without it, and may keep a worse one.", stacklevel=2
        )


def _copy(path: str, target: Path) -> None:
    with reading.opened(path) as source, target.open("wb") as file:
        shutil.copyfileobj(source, file)


def _holds(stamp: State | None, saved: _Saved) -> bool:
    """Whether a file is the one that was saved. That of an earlier release cannot deny it."""
    return stamp is not None and stamp.get("cost", saved.cost) == saved.cost
