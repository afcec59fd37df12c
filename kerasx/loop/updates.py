"""Reads the optimizers' counts of their updates, and objects to those that look wrong."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator

import keras

from kerasx._keras import optimizers as private
from kerasx._util import _optimizers, _variables
from kerasx.loop.run import Run
from kerasx.state import optimizers as optimizer_state


def count(optimizers: Iterable[keras.Optimizer]) -> dict[keras.Optimizer, int]:
    """Each optimizer's `iterations`. It warns of a counter that has wrapped around."""
    counts = {o: _variables.to_numpy(o.iterations).item() for o in optimizers}
    for optimizer in (optimizer for optimizer, count in counts.items() if count < 0):
        warnings.warn(
            f"The step counter of '{optimizer.name}' has passed 2**31, and has turned negative: "
            "Keras counts in 32 bits on this backend. kerasx allows for that, but stock schedules "
            "and the bias correction of optimizers such as Adam do not.",
            stacklevel=2,
        )
    return counts


def uses_kerasx(model: keras.Model) -> bool:
    """Whether any optimizer or schedule is kerasx's."""
    parts = _optimizers.all_optimizers(model)
    found = [*parts, *map(private.schedule_of, parts)]
    return any(type(part).__module__.startswith("kerasx.") for part in found)


@contextlib.contextmanager
def watched(run: Run) -> Iterator[None]:
    """A context around `fit`, which warns if gradients were accumulated and never applied."""
    parts = _optimizers.all_optimizers(run.model)
    leaves = [o for o in parts if _optimizers.is_leaf(o) and o.gradient_accumulation_steps]
    before, trains = count(leaves), run.has_epochs_left
    yield
    for leaf, updates in count(leaves).items():
        if trains and leaf.built and updates == before[leaf]:
            warnings.warn(
                f"'{leaf.name}' applied nothing in this fit, which had fewer batches than its "
                f"gradient_accumulation_steps={leaf.gradient_accumulation_steps}. Their gradients "
                "wait in the optimizer.",
                stacklevel=2,
            )


class SteeringCheck:
    """Notices, after the first epoch, updates that the callbacks' hooks have had no part in."""

    def __init__(self, run: Run) -> None:
        self._run, self._is_due = run, run.root is run
        self._updates = count(run.optimizers().values())
        self._unsteered = count(optimizer_state.unsteered(run.model) if run.steering.hooks else ())

    def look(self, only_if_updated: bool = False) -> None:
        run = self._run
        is_updated = self._updates != count(run.optimizers().values())
        if not (self._is_due and run.steering.hooks) or run.is_irregular:
            return
        if only_if_updated and not is_updated:
            return
        self._is_due = False
        for optimizer, before in self._unsteered.items():
            if _variables.to_numpy(optimizer.iterations) != before:
                warnings.warn(_UNSTEERED.format(optimizer.name, run.model.name), stacklevel=2)
        if not run.steering.has_run:
            raise ValueError(
                "kerasx's callbacks act inside the model's train function, which this training "
                "did not use. Train with `fit` or `train_on_batch`, or else use kerasx's "
                "schedules and optimizer wrappers in place of callbacks."
            )
        may_skip = any(
            isinstance(o, keras.optimizers.LossScaleOptimizer | _optimizers.OptimizerGroup)
            or o.gradient_accumulation_steps
            for o in _optimizers.all_optimizers(run.model)
        )
        if run.model.trainable_weights and not (is_updated or may_skip):
            raise ValueError(
                f"No optimizer of '{run.model.name}' was applied in a whole epoch, so kerasx's "
                "callbacks have nothing to steer. `train_step` must use `self.optimizer`, or an "
                "optimizer that is kept as an attribute of the model."
            )


_UNSTEERED = (
    "kerasx's callbacks do not steer the optimizer '{}', which has made updates. For them to "
    "act on it, keep it as an attribute of '{}'."
)
