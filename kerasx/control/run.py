"""What the kerasx callbacks of one `fit` share."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kerasx import _checks, _state
from kerasx._private import fit as private_fit
from kerasx._private import models
from kerasx._private import optimizers as private_optimizers
from kerasx.backends import backend
from kerasx.backends.base import Piece
from kerasx.control import rates
from kerasx.control.average import Average
from kerasx.control.steering import Steering

_open: list["Run"] = []


class Run:
    """One model's time in one `fit`.

    Attributes:
        callbacks: All callbacks of the model, in the order in which they are called.
        cleanup: Left when the fit ends, in whichever way.
        occasional: Prefixes of log names that some epochs rightly lack.
        quiet: Prefixes of log names that the progress bar leaves out.
        pieces: What the callbacks have asked to run in the compiled step.
    """

    def __init__(
        self,
        model: keras.Model,
        fit: private_fit.Loop,
        callbacks: Sequence[keras.callbacks.Callback],
    ) -> None:
        close_abandoned()
        self.model, self.callbacks = model, callbacks
        self._fit: private_fit.Loop | None = fit
        self.is_chief = backend.is_chief(model)
        self.cleanup = contextlib.ExitStack()
        self.occasional: set[str] = set()
        self.quiet: tuple[str, ...] = ()
        self.pieces: list[Piece] = []
        self.steering = Steering([])
        self._averages: list[Average] = []
        self._deferred: list[Callable[[], None]] = []
        self._earlier_steering: list[Steering] = []
        self._first_weights: int | None = None
        self._last_weights: int | None = None
        _open.append(self)

    @staticmethod
    def of(model: keras.Model) -> "Run":
        for run in reversed(_open):
            if run.model is model:
                return run
        raise RuntimeError("kerasx callbacks work only when passed to `model.fit(callbacks=...)`.")

    @property
    def is_open(self) -> bool:
        return self._fit is not None

    @property
    def fit(self) -> private_fit.Loop:
        assert self._fit is not None, "The fit is over."
        return self._fit

    def continues(self, earlier: "Run | None") -> bool:
        """Whether this run takes up where `earlier` ended."""
        if earlier is None or earlier.model is not self.model:
            return False
        self._earlier_steering.append(earlier.steering)
        if not self.fit["initial_epoch"]:
            return False
        if self._first_weights is None:
            self._first_weights = _state.fingerprint(self.model)
        return self._first_weights == earlier._last_weights

    def note_last_weights(self) -> None:
        """Records the weights that training ended with, for `continues`."""
        if self._last_weights is None:
            self._last_weights = _state.fingerprint(self.model)

    def close(self) -> None:
        if self.is_open:
            _open.remove(self)
            self._fit, self.callbacks, self._deferred = None, (), []
            self.cleanup.close()

    def defer(self, action: Callable[[], None]) -> None:
        """Runs `action` once every callback has had the current hook."""
        self._deferred.append(action)

    def run_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop(0)()

    def say(self, message: str) -> None:
        if self.is_chief:
            print(message, flush=True)

    def build(self, everything: bool = False) -> None:
        """Makes the weights and optimizer slots that TensorFlow would leave to the first step."""
        model = self.model
        unbuilt = any(not layer.built for layer in models.all_layers(model)[1:])
        with backend.scope(model):
            if everything or unbuilt or not model.weights:
                self._build_layers(everything)
            only = list(_state.optimizers_of(model)) == [""]
            if only and not model.optimizer.built and model.trainable_variables:
                model.optimizer.build(model.trainable_variables)

    def _build_layers(self, everything: bool) -> None:
        batch = private_fit.batch_spec(self.fit.iterator)
        try:
            if everything:
                models.build(self.model, batch)
            elif not self.model.built:
                self.model(keras.utils.unpack_x_y_sample_weight(batch)[0])
        except Exception as error:
            raise ValueError(
                f"kerasx callbacks need the weights of '{self.model.name}' before the first step, "
                "and calling it on the data's inputs failed. Build all its layers before `fit`."
            ) from error

    def optimizers(self, which: Any = None) -> dict[str, keras.Optimizer]:
        """The optimizers that update weights, by name: all, or those under one name or object."""
        found = {
            name: leaf
            for attribute, root in _state.optimizers_of(self.model).items()
            for name, leaf in _state.leaves(root, attribute).items()
        }
        if which is None:
            return found
        if isinstance(which, str):
            which = which.removesuffix("_optimizer")
            chosen = {n: o for n, o in found.items() if f"{n}_".startswith(f"{which}_")}
            chosen = {which: found[which]} if which in found else chosen
        else:
            inside = _state.leaves(which).values()
            chosen = {n: o for n, o in found.items() if not _state.without([o], inside)}
        if not chosen:
            _checks.refuse("optimizer", f"one of the model's optimizers: {', '.join(found)}", which)
        return chosen

    def gather_steering(self) -> None:
        """Joins the pieces, reusing an earlier fit's trace if they are the same."""
        same = [s for s in self._earlier_steering if s.pieces == self.pieces]
        self.steering = same[0] if same else Steering(self.pieces)
        self._earlier_steering = []

    def logged_rates(self) -> dict[str, float]:
        """The rate of each optimizer's latest step."""
        optimizers = self.optimizers()
        used = {n: o for n, o in optimizers.items() if o.built} or optimizers
        found = {}
        for name, optimizer in used.items():
            in_updates = optimizer in self.steering.rates or hasattr(self.model, "_counts_updates")
            count = optimizer.iterations if in_updates else private_optimizers.calls(optimizer)
            step = keras.ops.maximum(count - 1, 0)
            found[f"learning_rate_{name}"] = float(self.steering.rates.rate(optimizer, step))
        first = {"learning_rate": next(iter(found.values()))} if found else {}
        return first | found if len(found) > 1 else first

    def float_rates(self) -> list[float]:
        """The float rates that controllers have cut, to notice another callback undoing that."""
        return [
            float(_state.to_numpy(variable)) / folded
            for optimizer in self.optimizers().values()
            if (variable := rates.float_rate(optimizer)) is not None
            and 0 < (folded := float(self.steering.rates.folded(optimizer))) < 1
        ]

    def rewind(self, weights: Sequence[Any]) -> None:
        """Has training, and any average, go on from `weights`."""
        _state.assign(self.model.weights, weights)
        for average in self._averages:
            average.restart_from_model()

    def claim(self, average: Average) -> None:
        """Registers an average. A weight can show only one, in whichever of an ensemble's runs."""
        taken = [w for run in _open for other in run._averages for w in other.weights]
        if len(_state.without(average.weights, taken)) < len(average.weights):
            raise ValueError(
                "Two callbacks average the same weights, and the model can hold only one average. "
                "Use one, or give each its own `layer`."
            )
        self._averages.append(average)


def close_abandoned() -> None:
    """Ends the runs whose `fit` raised where no callback could see it."""
    for run in _open[::-1]:
        if run.is_open and not run.fit.running:
            run.close()
