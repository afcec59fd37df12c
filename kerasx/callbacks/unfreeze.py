"""Unfreezing layers in stages, within one fit."""

import dataclasses
import math
import re
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from kerasx._keras import functions
from kerasx._keras import optimizers as private
from kerasx._keras.models import all_layers
from kerasx._keras.optimizers import trained_variables
from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._config import register
from kerasx._util._types import Logs, State, Variables
from kerasx.backends import backend
from kerasx.callbacks._thawing import Plan
from kerasx.loop.callback import Callback
from kerasx.loop.planned import Planned
from kerasx.loop.run import Run
from kerasx.optimizers import rebuilding
from kerasx.optimizers.multipliers import Multipliers

# The models whose optimizers have seen their stages, and so know when each weight joined.
_thawed_here = weakref.WeakSet[keras.Model]()


@register
class Unfreeze(Callback):
    """Unfreezes layers in stages during one `fit`, to fine-tune a pretrained model.

    In plain Keras, each stage needs a `compile` and a `fit` of its own. This callback keeps the
    optimizer's state, the place in the learning rate schedule, weight averages and best scores
    from one stage to the next. The stage depends on the epoch alone, so `Resume` and
    `initial_epoch` continue in the right one. A weight that is unfrozen starts as under a new
    optimizer, with its own step count for Adam's bias correction.

    Whatever `stages` lists is frozen until its epoch, even if you left it trainable, and is
    trainable from then on. Everything else stays as you set it. A layer with LoRA trains its
    adapters and its bias, and its kernel stays frozen.

    The optimizer stays the same object, and a frozen weight takes no optimizer state. The step is
    compiled once for each stage. Accumulated gradients, the loss scale and exclusions from weight
    decay carry over too. Weight averages, `use_ema` and `Lookahead` treat an unfrozen weight as one
    that has been constant so far.

    To continue from a `.keras` checkpoint, pass the same stages and an `initial_epoch`. The file
    does not say at which step each weight was unfrozen, so that is worked out from the epochs,
    which are assumed to be of equal length.

    Limits:

    - A `.keras` file stores `trainable` only for layers that have a config in it. So if a stage has
      unfrozen only part of a layer, of a subclassed layer or of a keras-hub backbone, load its file
      with `compile=False`. `Resume` has no such limit.
    - In a trainer or a GAN, each network with an optimizer needs something to train from the start.
    - It refuses any other model with several optimizers, such as an ensemble that trains jointly,
      and a plain Keras model with its own `train_step` in a torch process group. For those, make
      each stage a `fit`, and call `compile` in between.
    - An optimizer of your own must keep each kind of state variable in a list with one entry for
      each weight, as Keras's optimizers do.

    Args:
        stages: A dict from a number of completed epochs to what is unfrozen then, so that
            `{2: base}` trains `base` from the third epoch on. A value is a layer, a model, a
            variable, a layer's name, a regular expression for the paths of weights as
            `RateMultipliers` takes it, or a list of those. A layer that is listed both by itself
            and as part of a larger one is unfrozen at its own epoch. `fit` warns if it is too
            short to reach a stage.
        batch_norm: Whether the `BatchNormalization` layers among those listed are unfrozen too.
            With False they stay frozen throughout, and keep their pretrained statistics.
        verbose: 1 prints the number of trainable parameters at each change of stage, and 0 prints
            nothing.

    Raises:
        ValueError: If `stages` is malformed. In `fit`, if an entry matches nothing in the model,
            if there is nothing to train in the first epoch, if the list has a second `Unfreeze`,
            or if the model has several optimizers and is not a trainer or a GAN.

    Examples:
        The head trains alone for two epochs, and then together with the base.

        >>> base, head = keras.layers.Dense(2), keras.layers.Dense(1)
        >>> model = keras.Sequential([keras.Input((1,)), base, head])
        >>> model.compile("sgd", "mse")
        >>> stages = kerasx.callbacks.Unfreeze({2: base})
        >>> show = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: print(base.trainable))
        >>> x = np.ones((1, 1))
        >>> history = model.fit(x, x, epochs=3, callbacks=[stages, show], verbose=0)
        False
        False
        True
    """

    _epoch = 0
    _counts_own_steps = True

    def __init__(
        self, stages: Mapping[int, Any], *, batch_norm: bool = True, verbose: int = 0
    ) -> None:
        super().__init__()
        if not isinstance(stages, Mapping) or not stages:
            _checks.refuse("stages", "a dict from epochs to layers, with an entry or more", stages)
        self.stages: dict[int, list[Any]] = {}
        for epoch, given in stages.items():
            keys = keras.tree.flatten(given) if isinstance(given, list | tuple) else [given]
            if not keys or not all(isinstance(k, str | keras.Layer | keras.Variable) for k in keys):
                _checks.refuse("stages", "made of layers, variables, names or lists of them", given)
            try:
                self.stages[_checks.integer("stages", epoch)] = keys
            except ValueError:
                _checks.refuse("stages", "keyed by whole numbers of epochs, from 0", epoch)
        self.batch_norm = _checks.boolean("batch_norm", batch_norm)
        self.verbose = _checks.boolean("verbose", verbose)

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, with names in place of layers and variables."""
        stages = {str(epoch): list(map(_as_text, keys)) for epoch, keys in self.stages.items()}
        return {"stages": stages, "batch_norm": self.batch_norm, "verbose": self.verbose}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Unfreeze":
        stages = {int(epoch): keys for epoch, keys in config["stages"].items()}
        return cls(stages, **{name: value for name, value in config.items() if name != "stages"})

    def __getstate__(self) -> State:
        # Layers are pickled as indices, to be found in the model's copy. Names may not be unique.
        parts = _parts(self._host) if self._host is not None else []
        places = {id(part): _Place(index, _as_text(part)) for index, part in enumerate(parts)}
        stages = {e: [places.get(id(key), key) for key in keys] for e, keys in self.stages.items()}
        return super().__getstate__() | {"stages": stages}

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if any((first <= epoch) != (first <= self._epoch) for first in self.stages):
            self._enter(self.model, epoch)
            count = sum(math.prod(weight.shape) for weight in self.model.trainable_weights)
            self.add_event("unfrozen", message := f"Unfreeze trains {count:,} parameters.")
            if self.verbose:
                self._run.say(f"\nEpoch {epoch + 1}: {message}")

    def _use_former_defaults(self) -> None:
        self._counts_own_steps = False

    def _before_fit(self, run: Run) -> None:
        """Freezes before Keras builds the optimizer, whose state for all weights may not fit."""
        model = run.model
        _check_model(model)
        if sum(isinstance(callback, Unfreeze) for callback in run.given) > 1:
            raise ValueError("A `fit` takes one Unfreeze. Put all stages in its dict.")
        if all(layer.built for layer in (model, *model.layers)):
            self._begin(model, run)
        else:  # Keras builds the model first, and `_check` does the rest.
            _announce(model, lambda: self._plan(model).trained())

    def _check(self) -> None:
        run = self._run
        if run.root is not run:
            raise ValueError(_SEVERAL.format(run.root.model.name))
        _check_model(run.model)
        run.build()
        self._begin(run.model, run)
        if (epochs := run.arguments["epochs"]) is not None and max(self.stages) >= epochs:
            first = min(epoch for epoch in self.stages if epoch >= epochs)
            warnings.warn(
                f"Unfreeze has a stage that starts after {first} epochs, so this fit of {epochs} "
                "leaves it frozen.",
                stacklevel=2,
            )

    def _begin(self, model: keras.Model, run: Run) -> None:
        # A saved state fits the stage in which it was saved, not the one that may now be due.
        resumed = run.must_restore and not _variables.overlap([self], run.revised)
        resumed |= run.epoch >= (run.arguments["epochs"] or 2**31)
        epoch = max(run.begun - 1, 0) if resumed else run.epoch
        if not all(_shares(model, self._plan(model).trained(epoch)).values()):
            what = repr(model.name)
            what = f"A network of {what}" if isinstance(model, Planned) else what
            raise ValueError(
                f"{what} has nothing to train in epoch {epoch + 1}, since Unfreeze keeps "
                f"what it lists frozen until its epoch. List what trains first under {epoch}."
            )
        with backend.scope(model):
            for optimizer in _shares(model, ()):
                rebuilding.check(optimizer)
        self._enter(model, epoch)
        if run.epoch and not run.must_restore and model not in _thawed_here:
            self._infer_first_steps(model, run.epoch)
        _thawed_here.add(model)

    def _infer_first_steps(self, model: keras.Model, epoch: int) -> None:
        """For an optimizer from a `.keras` file, which does not hold when each weight joined."""
        plan = self._plan(model)
        stages = sorted((first for first in {0, *self.stages} if first <= epoch), reverse=True)
        joined = {id(weight): first for first in stages for weight in plan.trained(first)}
        for leaf in filter(_optimizers.is_leaf, _optimizers.all_optimizers(model)):
            count, known = _variables.to_numpy(leaf.iterations).item(), private.first_steps(leaf)
            if leaf.built and count:
                weights = enumerate(trained_variables(leaf))
                found = {place: count * joined[id(w)] // epoch for place, w in weights}
                private.set_first_steps(leaf, found | known)

    def _enter(self, model: keras.Model, epoch: int) -> None:
        """Sets what is trainable in `epoch`, and rebuilds the optimizers for those weights."""
        self._epoch, plan = epoch, self._plan(model)
        changed = _announce(model, plan.trained().copy) | plan.apply(epoch)
        for optimizer, variables in _shares(model, model.trainable_variables).items():
            if optimizer.built and [*map(id, trained_variables(optimizer))] != [
                *map(id, variables)
            ]:
                with backend.scope(model):
                    rebuilding.rebuild(optimizer, variables, self._counts_own_steps)
                changed = True
        if changed:  # The other callbacks are bound again when `train_function` is remade.
            functions.forget(model)

    def _plan(self, model: keras.Model) -> Plan:
        parts = _parts(model)
        stages = {
            epoch: [parts[key.index] if isinstance(key, _Place) else key for key in keys]
            for epoch, keys in self.stages.items()
        }
        return Plan(model, stages, self.batch_norm)


def _announce(model: keras.Model, find: Callable[[], Variables]) -> bool:
    """Tells each `Multipliers` what the last stage trains. Returns whether a factor changed."""
    changed = False
    for root in _shares(model, ()):
        for part in _optimizers.nested(root):
            if isinstance(part, Multipliers):
                before = part._factors
                part._expect(lambda root=root: _shares(model, find())[root])  # type: ignore[misc]
                changed |= before != part._factors
    return changed


def _shares(model: keras.Model, variables: Variables) -> dict[keras.Optimizer, Variables]:
    """Each optimizer of the model, with those of `variables` that it trains."""
    if not isinstance(model, Planned):
        return {model.optimizer: variables}
    chosen = set(map(id, variables))
    found = model._weights_by_optimizer().items()
    return {optimizer: [w for w in weights if id(w) in chosen] for optimizer, weights in found}


@dataclasses.dataclass
class _Place:
    """What stands in a pickle for a layer or weight of the model."""

    index: int
    name: str


def _parts(model: keras.Model) -> Sequence[Any]:
    return [*all_layers(model), *model.weights]


def _as_text(key: Any) -> str:
    if isinstance(key, keras.Variable):
        return re.escape(key.path)
    return key if isinstance(key, str) else key.name


def _check_model(model: keras.Model) -> None:
    found = _optimizers.optimizers_of(model)
    if not found:
        _checks.refuse("model", "compiled with an optimizer, for Unfreeze to extend", model)
    is_joint = isinstance(model.optimizer, _optimizers.OptimizerGroup) and not isinstance(
        model, Planned
    )
    if list(found) != [""] or is_joint:
        raise ValueError(_SEVERAL.format(model.name))
    if getattr(model, "ddp_model", None) not in (None, model):
        raise ValueError(
            "Unfreeze cannot work under torch's DistributedDataParallel, which would not sum the "
            "gradients of thawed weights. Derive the model from `kerasx.Model`."
        )


_SEVERAL = (
    "Unfreeze needs a Trainer, or a model with one compiled optimizer, and '{}' has several. "
    "Make each stage a `fit`, with `compile` in between, or train one member at a time."
)
