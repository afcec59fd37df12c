"""Keeps the state from before a call of the train function, and tells what the call has broken."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasx._keras import models
from kerasx._util import _constants, _optimizers, _variables
from kerasx._util._types import Nested, State, Variables
from kerasx.backends import backend
from kerasx.backends.cluster import Workers
from kerasx.callbacks import _changing
from kerasx.loop.order import is_users
from kerasx.loop.planned import Planned
from kerasx.loop.run import Run
from kerasx.runs import encoding
from kerasx.step.skipping import Skipping

# No gradient overflows because of so low a loss scale.
_LOW_SCALE = 2.0**-14


class Snapshot(NamedTuple):
    copies: list[Nested]
    parts: State


@dataclasses.dataclass
class Symptoms:
    """What a call has left behind.

    Attributes:
        losses: The names of the losses that it has made NaN or infinite.
        broken: The weights and optimizer slots that it has made so, weights first.
        skipped: Whether a gradient was not finite, and was skipped or clipped.
        overflowed: Whether a loss scale was lowered, which may be healthy.
    """

    losses: list[str]
    broken: list[keras.Variable]
    skipped: bool
    overflowed: bool

    @property
    def is_fault(self) -> bool:
        return bool(self.losses or self.broken or self.skipped)


def gathered(workers: Workers, own: Any) -> list[Any]:
    """Every worker's numbers, text and arrays, which may be nested in lists and dicts."""
    if workers.count == 1:
        return [own]
    return [_constants.loaded(encoding.unseal(x)) for x in workers.bytes_of(encoding.seal(own))]


def changing_variables(run: Run) -> list[keras.Variable]:
    """All that a step may assign to. A frozen backbone may be most of a model, and is left out."""
    model = run.model
    tracker = getattr(models.loss_tracker(model), "variables", ())
    found = [*_changing.variables(run, run.steering.hooks), *model.metrics_variables, *tracker]
    has_rule = isinstance(model, Planned) or any(is_users(c) and c._hooks for c in run.joined)
    if has_rule or _optimizers.has_users_step(model):
        return _variables.unique(found)
    kernels = [w for layer in models.all_layers(model) for w in models.stock_kernels(layer)]
    frozen = _variables.without(kernels, model.trainable_weights)
    return _variables.without(_variables.unique(found), frozen)


class Watch:
    """Looks at the state between calls, so the compiled step computes what it would without it.

    Args:
        run: The run.
        variables: Its `changing_variables`.
        counts: Variables that count gradients which were not finite.
    """

    def __init__(self, run: Run, variables: Variables, counts: Variables) -> None:
        model, optimizers = run.model, _optimizers.all_optimizers(run.model)
        self.variables, self._workers = variables, run.workers
        self._places = {id(variable): index for index, variable in enumerate(variables)}
        self._losses = {id(mean.total): mean.name for mean in _changing.loss_means(model)}
        self._model, self._reads_logs = model, _optimizers.has_users_step(model)
        state = [*model.weights, *(v for optimizer in optimizers for v in optimizer.variables)]
        totals = [v for v in variables if id(v) in self._losses]
        self._screened = [
            variable
            for variable in _variables.unique([*state, *totals])
            if _variables.is_float(variable) and id(variable) in self._places
        ]
        # A weight that is not learned, such as a mask or a bound, may be infinite on purpose.
        self._may_be_infinite = {
            id(w) for w in model.non_trainable_weights if not w.name.startswith("moving_")
        }
        built = [optimizer for optimizer in optimizers if optimizer.built]
        self._counts = [*counts, *(o.skipped_batches for o in built if isinstance(o, Skipping))]
        self._scalers = [o for o in built if isinstance(o, keras.optimizers.LossScaleOptimizer)]
        self._keeper = backend.replays.keeper(variables, self._screened)
        self.find_parts(run)

    def find_parts(self, run: Run) -> None:
        """Looks anew for the state outside the variables."""
        self._parts = _changing.parts(run)
        # Elsewhere only the data's threads draw from these, and must not be set back.
        if keras.backend.backend() == "torch" or run.model.run_eagerly:
            self._parts |= {n: run.inventory.parts[n] for n in ("python_random", "numpy_random")}

    def snapshot(self) -> Snapshot:
        parts = {name: _variables.detached(part.get_state()) for name, part in self._parts.items()}
        return Snapshot(self._keeper.copy(), parts)

    def restore(self, snapshot: Snapshot) -> None:
        self._keeper.restore(snapshot.copies)
        for name, state in snapshot.parts.items():
            self._parts[name].set_state(state)

    def symptoms(self, before: Snapshot, logs: Any) -> Symptoms:
        """Compares the present state with `before`. `logs` are those of the call in between.

        All workers must call it, and all get the same answer.
        """
        sums = self._keeper.sums()
        suspects = [
            self._screened[index]
            for index in np.flatnonzero(~np.isfinite(sums))
            if np.isnan(sums[index]) or id(self._screened[index]) not in self._may_be_infinite
        ]
        new = [variable for variable in suspects if not self._is_broken(variable, before.copies)]
        if new:  # A sum of finite numbers may have overflowed.
            now = self._keeper.copy()
            new = [variable for variable in new if self._is_broken(variable, now)]
        losses = [self._losses[id(variable)] for variable in new if id(variable) in self._losses]
        if self._reads_logs and not any(id(variable) in self._losses for variable in suspects):
            losses = _bad_losses(logs, self._model)
        own = [
            losses,
            [self._places[id(variable)] for variable in new if id(variable) not in self._losses],
            any(self._change(count, before) for count in self._counts),
            any(self._has_overflowed(scaler, before) for scaler in self._scalers),
        ]
        each = gathered(self._workers, own) if any(self._workers.numbers(any(own))) else [own]
        names, places, skipped, overflowed = zip(*each, strict=True)
        broken = [self.variables[place] for place in dict.fromkeys(itertools.chain(*places))]
        losses = list(dict.fromkeys(itertools.chain(*names)))
        return Symptoms(losses, broken, any(skipped), any(overflowed))

    def lower_loss_scales(self) -> None:
        """Makes them so low that a gradient which is not finite has another cause."""
        for scaler in self._scalers:
            scale = _variables.to_numpy(scaler.dynamic_scale).item()
            _variables.assign([scaler.dynamic_scale], [min(scale, _LOW_SCALE)])

    def _is_broken(self, variable: keras.Variable, copies: Sequence[Nested]) -> bool:
        arrays = map(_variables.to_numpy, keras.tree.flatten(copies[self._places[id(variable)]]))
        if id(variable) in self._may_be_infinite:
            return any(np.isnan(array).any() for array in arrays)
        return not all(np.isfinite(array).all() for array in arrays)

    def _change(self, scalar: keras.Variable, before: Snapshot) -> float:
        old = keras.tree.flatten(before.copies[self._places[id(scalar)]])[0]
        return float(_variables.to_numpy(scalar).item() - _variables.to_numpy(old).item())

    def _has_overflowed(self, scaler: keras.Optimizer, before: Snapshot) -> bool:
        change = self._change(scaler.dynamic_scale, before)
        # In a call of several steps, the scale may have been doubled and halved.
        return change < 0 or (change == 0 and self._change(scaler.step_counter, before) < 0)


def _bad_losses(logs: Any, model: keras.Model) -> list[str]:
    """The losses that are not finite in the logs of a `train_step` that keeps no mean of them."""
    found = [
        name
        for name, value in (logs.items() if isinstance(logs, Mapping) else ())
        if name.endswith("loss")
        and not isinstance(value, Mapping)
        and not np.isfinite(_variables.as_array(value)).all()
    ]
    # A metric such as `log_loss` is not trained on.
    inner = (x for metric in model.metrics for x in getattr(metric, "metrics", ())) if found else ()
    metrics = {metric.name for metric in inner}
    return [name for name in found if name not in metrics]
