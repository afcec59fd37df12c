"""A limit on how long a job trains."""

import contextlib
import time
from collections.abc import Iterator

from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Logs, State
from kerasx.loop.callback import Callback
from kerasx.loop.run import Run


@register
class TimeLimit(Callback):
    """Ends `fit` between two steps once a given time has passed.

    Use it where a scheduler limits how long a job may run. Together with `Resume` it pauses the
    run: it writes a checkpoint and `fit` returns at once, with a History of the complete epochs.
    The next job continues from that step, with the result of an uninterrupted run. Without
    `Resume` it stops the run: the current epoch ends early, and is validated and logged.

    Each job trains at least one step, so that the run always makes progress. The members of an
    ensemble's `fit_sequentially` share one limit.

    A paused `fit` leaves the averaged or best weights in the model if a callback keeps them, as any
    `fit` does. To call `fit` again in the same process, build the data anew, as a new job would.

    Args:
        seconds: The limit in seconds of wall-clock time, counted from the call of `fit`. Set it
            below the scheduler's limit by the time of one step, one validation and one checkpoint.
        across_restarts: Whether the limit is for the whole run that `Resume` keeps, and not for
            each job. The time of each earlier job then counts too, up to its last checkpoint. Once
            the time is used up, a job trains nothing.
        verbose: 1 prints a line when the limit is reached, even if `fit` has `verbose=0`.

    Attributes:
        reached: Whether the limit ended the last `fit`. Read it to tell a paused run from a
            finished one.

    Raises:
        ValueError: If `seconds` is negative or not finite, or if the callback is used in a training
            loop of your own or given to one member of an ensemble that trains jointly.

    Examples:
        With no time at all, a job trains one step, writes a checkpoint and pauses.

        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> limit = kerasx.callbacks.TimeLimit(seconds=0)
        >>> callbacks = [limit, kerasx.callbacks.Resume("run")]
        >>> data = kerasx.data.batches((np.ones((8, 1)), np.ones(8)), batch_size=2)
        >>> history = model.fit(data, epochs=100, callbacks=callbacks, verbose=0)
        >>> limit.reached, int(model.optimizer.iterations.numpy()), history.epoch
        (True, 1, [])
    """

    _only_watches = True
    _spans_fits = False
    _earlier: float  # The seconds that earlier jobs of this run have spent.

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
        # If validation has used the time up, stop now, and not one batch into the next epoch.
        if not self._run.save_now and not self.reached:
            self._between_steps()

    @contextlib.contextmanager
    def _spanning_fits(self) -> Iterator[None]:
        """A context whose fits share one limit, as those of an ensemble's members do."""
        self._start_clock()
        self._spans_fits = True
        try:
            yield
        finally:
            self._spans_fits = False

    def _details(self) -> State:
        return {}  # With `Resume`, it only pauses.

    def _start_clock(self) -> None:
        self._began, self._earlier, self.reached = time.monotonic(), 0.0, False

    def _before_fit(self, run: Run) -> None:
        if not self._spans_fits:
            self._start_clock()

    def _check(self) -> None:
        self._first_total: int | None = None
        self._run.act_between_steps(self)

    def _between_steps(self) -> None:
        run, feed = self._run, self._run.feed
        if self._first_total is None:
            self._first_total = feed.total
        spent = self._earlier if self.across_restarts else 0.0
        if feed.total > self._first_total:  # This job's time counts once it has trained a step.
            spent += time.monotonic() - self._began
        is_finishing = not feed.left and run.epoch + 1 >= run.arguments["epochs"]
        if is_finishing or not run.agree(bool(spent) and spent >= self.seconds):
            return
        self.reached = True
        if self.verbose or run.arguments["verbose"]:
            fate = "pauses" if run.save_now else "stops"
            run.say(f"\nEpoch {run.epoch + 1}: TimeLimit {fate} after {spent:.0f} seconds.")
        if run.save_now:
            run.record("paused", f"TimeLimit has reached its {self.seconds:g} seconds.")
            run.save_now()
            run.is_paused = True
        else:
            self.model.stop_training = True
            run.stoppers.append(self)
