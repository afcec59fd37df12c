"""When `Resume` writes a checkpoint, and how it leaves `fit` after a signal."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kerasx._util import _constants, _variables
from kerasx._util._types import Part, State
from kerasx.backends import backend
from kerasx.callbacks._progress import Progress
from kerasx.callbacks._recorder import Recorder
from kerasx.data import sources
from kerasx.loop import order, signals
from kerasx.loop.run import Run
from kerasx.runs import latest
from kerasx.runs.folder import Folder, name_of
from kerasx.runs.saves import Draft
from kerasx.state.inventory import RANDOM

# What one worker may have noticed, and all must then act on.
_SIGNALLED, _TIME_IS_UP = 1, 2


class Plan(NamedTuple):
    """The arguments of `Resume` that say when and how to write."""

    every_epochs: int
    every_steps: int | None
    every_seconds: float | None
    keep_every_epochs: int | None
    keep: int
    background: bool


class Saver:
    """Writes the checkpoints of one fit.

    Validation, and the hooks at the end of an epoch, change the state in ways that cannot be saved
    half done. So a *standby* checkpoint is made in memory before them. It is written only if a
    signal comes before they end, and the resumed run then repeats them.
    """

    _progress: Progress
    _describe: Callable[[State], State]

    def __init__(self, run: Run, folder: Folder, plan: Plan) -> None:
        self._run, self._folder, self._plan = run, folder, plan
        self.notice, self.recorder = signals.Notice(), Recorder(run, folder, plan.background)
        self._saved_total: int | None = None  # The batches of the run that are in a checkpoint.
        self._saved_at, self._newest = time.monotonic(), ""
        self._standby: tuple[str, Draft | None] | None = None
        data = run.arguments["x"], run.arguments["validation_data"]
        self.notice.loaders = list(filter(sources.is_loader, data))
        self.notice.is_chief, self.notice.has_peers = run.is_chief, run.workers.count > 1
        run.waiting = self._between_epochs

    def start(self, progress: Progress, describe: Callable[[State], State]) -> None:
        """Begins once the run is restored. `describe(state)` gives what a checkpoint says of it."""
        self._progress, self._describe, feed = progress, describe, self._run.feed
        self._saved_total, self._saved_at = feed.total, time.monotonic()
        if feed.may_wait:
            feed.waiting = self._reading
            self._run.cleanup.enter_context(backend.reading_in_python(feed.model, feed.iterator))
            self.notice.loaders.append(feed)

    def between_steps(self) -> None:
        self._standby = None
        self._folder.raise_if_failed()
        self.recorder.update(in_epoch=True)
        is_signalled, is_due = self._poll()
        if is_signalled:
            self.save_now()
            self.notice.exit()
        if is_due and self._run.feed.left:  # Else the epoch's own checkpoint is about to come.
            self._save_in_epoch()

    def make_standby(self) -> None:
        """Copies the state after an epoch's last step, if what follows may take long."""
        run, weights = self._run, self._run.model.weights
        validates = run.arguments.has_validation and run.arguments.validates(run.epoch)
        measures = any(order.stage(callback) == order.Stage.MEASURE for callback in run.joined)
        may_take_long = validates or run.feed.may_wait or measures
        # A copy of sharded weights would stay on the devices.
        if self._is_saved() or not may_take_long or any(map(_variables.is_sharded, weights)):
            return
        if _variables.is_large(weights):
            self._folder.wait()  # So that there is one copy of the state at most.
        with contextlib.suppress(FloatingPointError):  # The end of the epoch raises it again.
            place = self._place_in_epoch()
            copy = backend.copy if self._plan.background else _copier_to_disk()
            self._standby = name_of(place), self._draft(place, copy)

    def during_validation(self) -> None:
        if (self._standby or self._is_saved()) and self._run.agree(self.notice.received):
            with self.notice.busy():
                self._write_standby()
                self._wait()
                self.notice.exit()

    def end_epoch(self, done: int) -> None:
        run, stopped = self._run, bool(self._run.model.stop_training)
        with self.notice.busy():
            is_signalled, is_due = self._poll()
            is_last = stopped or done >= run.arguments["epochs"]
            every = self._plan.keep_every_epochs
            if is_milestone := bool(every and done % every == 0):
                self._folder.milestones = [*self._folder.milestones, done]
            is_due |= is_milestone or done % self._plan.every_epochs == 0
            if is_signalled or is_due or is_last:
                self._standby = None
                self._save({"epochs": done, "batches": None, "stopped": stopped})
            self.recorder.update()
            if is_signalled:
                self._wait()
                self.notice.exit()

    def save_finished(self, place: State) -> None:
        """Saves a run that has had nothing to train, since its folder does not say that yet."""
        self._save({"epochs": place["epochs"], "batches": None, "stopped": place["stopped"]})
        self._wait()
        if self._run.is_chief and latest.NAME in self._folder.store.names():
            self._folder.store.delete(latest.NAME)

    def save_now(self) -> None:
        self._save_in_epoch()
        self._wait()

    @contextlib.contextmanager
    def _between_epochs(self) -> Iterator[None]:
        try:
            with self.notice.waiting(self._save_standby_alone):
                yield
        except Exception:
            # Another worker may have had the signal, and left in the middle of a validation step.
            if self.notice.has_peers and self.notice.is_chief:
                self._write_standby()
            raise

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """The context in which the feed waits for the batches of a call."""
        run, random = self._run, self._run.inventory.save(*RANDOM)

        def save() -> bool:
            for name in RANDOM:  # The data has drawn from them since, and so may the steps.
                part = run.inventory.parts[name]
                run.inventory.parts[name] = Part(
                    functools.partial(random.get, name), part.set_state
                )
            run.feed.is_cut_short = True
            self.save_now()
            return True

        def tell_others_and_save() -> bool:
            with backend.scope(run.model):
                run.agree(_SIGNALLED)
                return save()

        with self.notice.waiting(tell_others_and_save), signals.reading():
            yield
        # No worker begins a step that another has no batch for.
        if run.workers.count > 1 and run.agree(0):
            save()
            self.notice.exit()

    def _save_standby_alone(self) -> bool:
        """Needs no other worker, since they may be in the middle of a validation step."""
        if not (self._standby or self._is_saved()):
            return False
        if self._run.is_chief:
            self._write_standby()
            self._folder.wait()
            return True
        awaited = self._standby[0] if self._standby else self._newest
        return not awaited or awaited in self._folder.saves()

    def _write_standby(self) -> None:
        if self._standby is not None:
            (name, draft), self._standby = self._standby, None
            self._write(name, draft)

    def _is_saved(self) -> bool:
        return self._saved_total is None or self._saved_total == self._run.feed.total

    def _poll(self) -> tuple[bool, bool]:
        """Whether any worker has had a signal, and whether a checkpoint is due by steps or time."""
        late = time.monotonic() - self._saved_at >= (self._plan.every_seconds or math.inf)
        flags = self._run.agree(_SIGNALLED * self.notice.received | _TIME_IS_UP * late)
        total, every = self._run.feed.total, self._plan.every_steps
        by_steps = bool(every and total // every > (self._saved_total or 0) // every)
        return bool(flags & _SIGNALLED), by_steps or bool(flags & _TIME_IS_UP)

    def _wait(self) -> None:
        self._folder.wait()
        self._run.agree(0)  # A worker that left early could take the chief with it.

    def _place_in_epoch(self) -> State:
        run = self._run
        return {"epochs": run.epoch, "batches": run.feed.batches + run.feed.lead, "stopped": False}

    def _save_in_epoch(self) -> None:
        if not self._is_saved():
            self._save(self._place_in_epoch())

    def _save(self, place: State) -> None:
        self._folder.wait()  # So that there is one copy of the state at most.
        copies = self._plan.background and self._run.is_chief
        self._write(name_of(place), self._draft(place, backend.copy if copies else None))

    def _draft(self, place: State, copy: Callable[[Any], Any] | None) -> Draft | None:
        """None on a worker that has nothing to write. All workers must call it."""
        run, model = self._run, self._run.model
        writes = run.is_chief or any(map(_variables.is_sharded, model.weights))
        # First what reads few variables, since the device may still be busy with the last steps.
        state = run.inventory.save() if writes else {}
        state |= self._describe(state) if writes else {}
        if place["batches"] is not None:
            for callback in run.joined:
                callback._check_before_saving()
            place = place | {"in_epoch": self._progress.in_epoch()}
        place = place | self._progress.of_other_workers()
        if not writes:
            return None
        state |= place
        state |= self.recorder.describe(state)
        return Draft(state, model.non_trainable_weights, copy)

    def _write(self, name: str, draft: Draft | None) -> None:
        run, plan = self._run, self._plan
        if run.is_chief:
            self._progress.warn_if_not_exact()
        if draft is not None:
            self._folder.write(name, draft, plan.keep, plan.background, run.workers)
            self.recorder.note_write(name)
        self._saved_total, self._saved_at, self._newest = run.feed.total, time.monotonic(), name


def _copier_to_disk() -> Callable[[Any], _constants.LazyArray]:
    spill = _constants.Spill()
    return lambda value: spill.add(backend.copy(value).read())
