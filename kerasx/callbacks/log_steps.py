"""The learning rate and the gradient norm of every update, for the logs and TensorBoard."""

import contextlib
import math
import os
import warnings
from collections.abc import Sequence

import keras

from kerasx._util import _checks, _paths
from kerasx._util._config import register
from kerasx._util._types import Logs, State
from kerasx.backends.base import StepHook
from kerasx.backends.portion import MOST_STEPS
from kerasx.loop.callback import Callback
from kerasx.loop.order import Stage
from kerasx.runs.board import Events
from kerasx.step.gradients import Recorder, Ring, Update

# A user's step may update several times with one optimizer, and a loop may skip batch hooks.
_UPDATES_PER_STEP = 8
_MEAN, _MAX = "gradient_norm", "max_gradient_norm"


@register
class LogSteps(Callback):
    """Logs the learning rate and the gradient norm of every optimizer update.

    Use it to check a schedule, choose a clipping threshold, or find where a run became unstable.
    Both values are gathered inside the compiled step, so no update is missed under
    `steps_per_execution`, up to 131,072 in a call.

    The learning rate includes every callback's factor, but not the per-layer multipliers of an
    optimizer wrapper. The norm is the L2 norm of all the gradients that one optimizer applies,
    before clipping. Loss scaling is undone, accumulated batches are averaged, replicas are
    combined, and a sparse gradient counts as its dense equivalent. A batch that is skipped for
    overflow is left out.

    The batch logs get the latest `learning_rate` and `gradient_norm`. The epoch logs get the mean
    norm as `gradient_norm`, and the largest as `max_gradient_norm`. Other callbacks can monitor
    those, with `mode="min"`. With several optimizers these names belong to the first, and each has
    its own too, such as `gradient_norm_generator`. TensorBoard then gets only the long names. An
    optimizer that makes no update in an epoch has no norm in that epoch's logs.

    TensorBoard's points are numbered by each optimizer's `iterations`, so the curves continue in a
    resumed run, a loaded model or a second `fit`. Repeated updates are written again under the same
    numbers. The file is flushed after each epoch, before each checkpoint of `Resume`, and when
    `fit` ends. With several workers, only the chief writes.

    Limits:

    - The values are fetched after each call of the train function, which waits for the device.
    - The gradients are only read, but XLA compiles another program, which need not round alike.
    - A `train_step` of your own must call `apply`, `apply_gradients` or `stateless_apply` on the
      model's optimizers, at most eight times in a step, and on JAX not inside a `lax.cond`.
    - A training loop of your own must call `on_train_batch_end`.
    - The callback warns if it has missed updates.

    Args:
        log_dir: A folder for TensorBoard. The scalars are written to its subfolder `steps`. The
            default is the `log_dir` of a `keras.callbacks.TensorBoard` in the same list. With
            neither, no file is written.
        every_steps: The number of updates between the points written for TensorBoard, starting
            at update 0. The logs still cover every update.

    Raises:
        ValueError: If an argument is invalid, or if the callback is given to one member of an
            ensemble in place of the ensemble's `fit`.
        ImportError: From `fit`, if there is a folder to write to and `tensorboard` is missing.

    Examples:
        The two updates have gradients of norm 8 and 4.

        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile(keras.optimizers.SGD(0.25), "mse")
        >>> x, log = np.ones((2, 1)), kerasx.callbacks.LogSteps()
        >>> history = model.fit(x, 4 * x, batch_size=1, callbacks=[log], verbose=0)
        >>> [round(history.history[key][0], 3) for key in ("gradient_norm", "max_gradient_norm")]
        [6.0, 8.0]
    """

    _TRANSIENT = (*Callback._TRANSIENT, "_recorder", "_writer")
    _stage = Stage.MEASURE
    _only_watches = True
    _recorder: Recorder | None = None
    _writer: Events | None = None
    # Keyed by the optimizer's index: Keras numbers its names, so they differ between runs.
    _latest: dict[str, list[float]]  # The latest learning rate and norm.
    _sums: dict[str, list[float]]  # The count, sum and largest of the epoch's norms.

    def __init__(
        self, log_dir: str | os.PathLike[str] | None = None, *, every_steps: int = 1
    ) -> None:
        super().__init__()
        if log_dir is not None and not (isinstance(log_dir, str | os.PathLike) and str(log_dir)):
            _checks.refuse("log_dir", "None or the path of a folder", log_dir)
        if log_dir is not None and not _paths.is_url(os.fspath(log_dir)):
            _paths.anywhere("log_dir", log_dir)
        self.log_dir = None if log_dir is None else os.path.expanduser(log_dir)
        self.every_steps = _checks.integer("every_steps", every_steps, at_least=1)
        self._warned = False
        self._reset()

    def get_state(self) -> State:
        self._flush()  # A run that resumes from this state will not write these updates again.
        return {"latest": dict(self._latest), "sums": dict(self._sums)}

    def set_state(self, state: State) -> None:
        self._latest, self._sums = dict(state["latest"]), dict(state["sums"])

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._sums = {}

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._drain()
        for place, suffixes in self._suffixes().items():
            if logs is not None and place in self._latest:
                rate, norm = self._latest[place]
                for suffix in suffixes:
                    logs |= {f"learning_rate{suffix}": rate, f"{_MEAN}{suffix}": norm}

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        self._drain()
        self._flush()
        for place, suffixes in self._suffixes().items():
            if place in self._sums:
                count, total, largest = self._sums[place]
                for suffix in suffixes:
                    logs |= {f"{_MEAN}{suffix}": total / count, f"{_MAX}{suffix}": largest}

    def _reset(self) -> None:
        self._latest, self._sums = {}, {}

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        run, model = self._run, self._run.model
        if run.root is not run:
            raise ValueError(
                "Give LogSteps to the ensemble's `fit` itself, not through a factory. There it "
                "logs every member."
            )
        if run.started:
            self._drain()
        run.build()
        # A ring takes the next power of two above this.
        size = max(model.steps_per_execution, MOST_STEPS - 1) * _UPDATES_PER_STEP
        self._recorder = Recorder(model, run.optimizers(), size)
        return [self._recorder]

    def _check(self) -> None:
        run = self._run
        # An optimizer that makes no update in an epoch logs no norm.
        suffixes = ["", *(f"_{name}" for name in run.optimizers())]
        run.optional_logs |= {kind + suffix for kind in (_MEAN, _MAX) for suffix in suffixes}
        run.quiet += (_MAX, "gradient_norm_member_")
        boards = [c.log_dir for c in run.callbacks if isinstance(c, keras.callbacks.TensorBoard)]
        log_dir = self.log_dir or next(iter(boards), None)
        # Not the folder `train`: TensorBoard follows only the newest file of a folder.
        if log_dir and run.is_chief:
            self._writer = Events("log_dir", _paths.join(os.fspath(log_dir), "steps"))
        self._warned = False
        run.cleanup.callback(self._finish)

    def _rings(self) -> list[tuple[str, str, Ring]]:
        """The index, name and ring buffer of each optimizer that is in use."""
        rings = enumerate(self._recorder.rings.items() if self._recorder else ())
        return [(str(place), name, ring) for place, (name, ring) in rings if ring.optimizer.built]

    def _suffixes(self) -> dict[str, list[str]]:
        """The suffixes of each optimizer's log names. TensorBoard uses only the last of them."""
        rings = self._rings()
        return {
            place: [""] * (index == 0) + [f"_{name}"] * (len(rings) > 1)
            for index, (place, name, _) in enumerate(rings)
        }

    def _drain(self) -> None:
        """Reads the recorded updates. It avoids `self.model`, which on JAX fetches all weights."""
        suffixes = self._suffixes()
        for place, name, ring in self._rings():
            updates, missed = ring.take()
            for update in updates:
                self._add(place, suffixes[place][-1], update)
            if missed and not self._warned:
                self._warned = True
                warnings.warn(_MISSED.format(missed, name), stacklevel=2)

    def _add(self, place: str, suffix: str, update: Update) -> None:
        step, rate, norm = update
        count, total, largest = self._sums.get(place, (0, 0.0, 0.0))
        largest = norm if math.isnan(norm) or norm > largest else largest
        self._latest[place], self._sums[place] = [rate, norm], [count + 1, total + norm, largest]
        if self._writer is not None and step % self.every_steps == 0:
            scalars = {f"learning_rate{suffix}": rate, f"{_MEAN}{suffix}": norm}
            self._writer.write(
                step, [{"tag": tag, "simple_value": x} for tag, x in scalars.items()]
            )

    def _flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def _finish(self) -> None:
        """Runs however the training ends."""
        with contextlib.suppress(Exception):  # On JAX a step that was cut short leaves no rows.
            self._drain()
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


_MISSED = (
    "LogSteps has missed {} updates of '{}'. It needs `on_train_batch_end` after each call of the "
    "train function, and a `train_step` that applies the model's optimizer, not one inside it."
)
