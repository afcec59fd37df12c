"""What a training step can change, for the callbacks that undo steps."""

from collections.abc import Sequence
from typing import Any

import keras

from kerasx._keras.seeds import global_seed_state
from kerasx._util import _optimizers, _variables, _walk
from kerasx.backends.base import StepHook
from kerasx.loop.order import is_users
from kerasx.loop.run import Run


def variables(run: Run, hooks: Sequence[StepHook]) -> list[keras.Variable]:
    """Those of the model, its optimizers, `hooks` and the user's callbacks, but no metric's."""
    holders = (run.model, *_optimizers.all_optimizers(run.model), *hooks, run.steering.rates)
    found = [variable for holder in holders for variable in holder.variables]
    for callback in filter(is_users, run.callbacks):
        kept = _walk.walk(callback, {}, enters=lambda _: False)
        found += [value for _, value in kept if isinstance(value, keras.Variable)]
    return _variables.unique([*found, global_seed_state()])


def parts(run: Run) -> dict[str, Any]:
    """The state outside those variables, by name."""
    known = run.inventory.parts
    own = {"backend": known["backend_random"], "accumulated": known["accumulated"]}
    return run.inventory.held_parts() | own


def loss_means(model: keras.Model) -> list[keras.metrics.Mean]:
    """The model's running means of a loss."""
    means = [metric for metric in model.metrics if isinstance(metric, keras.metrics.Mean)]
    return [mean for mean in means if mean.name.endswith("loss")]
