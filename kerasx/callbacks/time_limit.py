"""A limit on how long a job trains."""

import contextlib
import time
from collections.abc import Iterator

from kerasx import _checks
from kerasx._config import register
from kerasx._patching import patched
from kerasx._types import Logs, State
from kerasx.fitting.call import Call, Pause
from kerasx.fitting.callback import Callback


@register
class TimeLimit(Callback):
    """Ends `fit` between two steps once it has run for so long.

    Beside `Resume` the run is saved and paused, not stopped: `fit` returns at once, and the next
    job goes on from that step as if there had been no pause. Without `Resume`, the epoch is cut
    short, validated and logged.

    Args:
        seconds: Counted from the call of `fit`. Leave room for one step, one validation and one
            save. Each job trains at least one step, so that the run always gets on.
        across_restarts: Whether the time of earlier jobs counts too, up to their last saves. Once
            that is used up, a job trains nothing.
        verbose: 1 prints the pause, even if `fit` is silent.

    Attributes:
        reached: Whether the limit ended the last `fit`.
    """

    _only_watches = True
    _spans_fits = False
    _earlier: float

    def __init__(self, seconds: float, *, across_restarts: bool = False, verbose: int = 0) -> None:
        super().__init__()
        self.seconds = _checks.number("seconds", seconds, at_least=0)
        self.across_restarts = _checks.boolean("across_restarts", across_restarts)
        self.verbose = _checks.boolean("verbose", verbose)
        self._start_clock()

    def get_state(self) -> State:
        return {"spent": self._earlier + time.monotonic() - self._began}

    def set_state(self, state: State) -> None:
        self._earlier = max(self._earlier, state["spent"])

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if not self._run.save_now and not self.reached:  # Or an epoch of one batch would follow.
            self._between_steps()

    @contextlib.contextmanager
    def _spanning_fits(self) -> Iterator[None]:
        """A context whose fits share one limit, as those of an ensemble's members do."""
        self._start_clock()
        with patched(self, _spans_fits=True):
            yield

    def _start_clock(self) -> None:
        self._began, self._earlier, self.reached = time.monotonic(), 0.0, False

    def _before_fit(self, call: Call) -> None:
        if not self._spans_fits:
            self._start_clock()

    def _check(self) -> None:
        self._first_total: int | None = None
        self._run.cursor(self).between.append(self._between_steps)

    def _between_steps(self) -> None:
        run, cursor = self._run, self._run.cursor(self)
        if self._first_total is None:
            self._first_total = cursor.total
        earlier = self._earlier if self.across_restarts else 0
        spent = earlier + (time.monotonic() - self._began) * (cursor.total > self._first_total)
        is_finishing = (
            cursor.batches is None or cursor.is_at_end
        ) and run.call.epoch + 1 >= run.call["epochs"]
        if is_finishing or not run.agree(bool(spent) and spent >= self.seconds):
            return
        self.reached = True
        if self.verbose or run.call["verbose"]:
            fate = "pauses" if run.save_now else "stops"
            run.say(f"\nEpoch {run.call.epoch + 1}: TimeLimit {fate} after {spent:.0f} seconds.")
        if run.save_now:
            run.save_now()
            cursor.end()  # So that `Rollback` checks the weights that `fit` leaves.
            raise Pause
        self.model.stop_training = True
