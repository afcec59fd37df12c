"""A trial: a symbolic forward pass of a trainer, ahead of training.

It builds the networks, finds mistakes before any weight has changed, and tells what is logged: on
JAX, every metric must exist before the step is compiled.
"""

import functools
import inspect
import json
from collections.abc import Callable, Sequence

import keras
from keras import ops

from kerasx._keras import functions, models
from kerasx._keras.models import all_layers
from kerasx._util._patching import together, wrapped
from kerasx._util._types import Context, Function, Nested, T
from kerasx.backends import backend
from kerasx.step.updates import examples_in
from kerasx.training import objectives
from kerasx.training.logbook import Names
from kerasx.training.noise import EVALUATION, Stream
from kerasx.training.plan import Phase
from kerasx.training.step import Step

_HAVE_STATISTICS = (keras.layers.BatchNormalization, keras.layers.SpectralNormalization)
_AMOUNTS_OF_NOISE = ("dropout", "factor", "rate", "recurrent_dropout", "stddev")


def prepare_logs(trainer: keras.Model, data: Nested) -> None:
    """Tells the logbook what each phase, or else validation, logs on the symbolic `data`."""
    evaluating, logbook = trainer._evaluating, trainer._logbook
    described = json.dumps(keras.saving.serialize_keras_object(data))
    if logbook.is_for(described, evaluating):
        return
    phases = [None] if evaluating else trainer._plan.phases
    passes = [_logged_names(trainer, data, phase) for phase in phases]
    _check_weights_are_used(trainer, data, [*phases, *trainer._plan.phases * evaluating])
    if not any(passes[0]):
        raise ValueError("`compute_objectives` gives nothing to log when not training.")
    with backend.scope(trainer):
        has_changed = logbook.prepare(passes, described, evaluating)
    if has_changed and evaluating:
        trainer.test_function = None
    elif has_changed:
        functions.set_train_function(trainer, None)
    if not evaluating:
        trainer._trained_on = described


def build_networks(trainer: keras.Model, data: Nested) -> None:
    """Builds the networks of a trainer that is being loaded, and so has no plan yet."""
    phase = Phase(tuple(trainer._networks))
    _run(trainer, data, lambda data: trainer.compute_objectives(*_begin(trainer, data, phase)))


def _begin(trainer: keras.Model, data: Nested, phase: Phase | None) -> tuple[Nested, Step]:
    """The arguments of `compute_objectives`. `phase` is None for validation."""
    batch = trainer._batch(data)
    stream = Stream(trainer.seed, EVALUATION, 0, 0, examples_in(batch))
    return batch, Step(trainer, phase, stream, is_trial=True)


def _logged_names(trainer: keras.Model, data: Nested, phase: Phase | None) -> Names:
    def compute(data: Nested) -> tuple[Step, objectives.Outcome]:
        batch, step = _begin(trainer, data, phase)
        with together(_refusing(weight, step) for weight in trainer.trainable_weights):
            return step, objectives.compute(batch, step)

    weights = len(trainer.weights)
    step, outcome = _run(trainer, data, compute)
    if len(trainer.weights) != weights:  # Check the weights that the pass has just built too.
        _run(trainer, data, compute)
    _check_training_is_stated(step)
    losses = [f"{name}_loss" for name in outcome.losses]
    return Names([*losses, *outcome.terms], list(outcome.values), step._metrics)


def _run(trainer: keras.Model, data: Nested, function: Callable[[Nested], T]) -> T:
    """Calls `function` on stand-ins for the symbolic `data`. It builds, and changes nothing."""
    results: list[T] = []
    errors: list[Exception] = []

    def attempt(data: Nested) -> Nested:
        try:
            results.append(function(data))
        except Exception as error:
            errors.append(error)
            raise
        return ops.zeros(())

    random = backend.get_random()
    try:
        with backend.scope(trainer):
            if trainer.run_eagerly:  # The user's code may then look at values.
                with keras.StatelessScope():
                    attempt(keras.tree.map_structure(_ones, data))
            else:
                models.output_spec(attempt, data)
    except Exception as error:
        # Keras would bury the user's error in advice on `compute_output_spec`.
        raise (errors[-1] if errors else error) from None
    finally:
        backend.set_random(random)
    return results[-1]


def _refusing(weight: keras.Variable, step: Step) -> Context:
    """Forbids assigning to `weight`: JAX would differentiate through it, and torch may fail."""

    def checked(assign: Function, value: Nested) -> Nested:
        if not step._calls.is_in_layer:
            raise ValueError(
                f"`compute_objectives` assigns to the weight '{weight.path}'. Do that in the "
                "trainer's method `after_update`, which is outside the gradients."
            )
        return assign(value)

    return wrapped(weight, assign=checked)


def _ones(spec: keras.KerasTensor | None) -> Nested:
    if spec is None:
        return None
    shape = [2 if size is None else size for size in spec.shape]
    return ops.full(shape, "1" if spec.dtype == "string" else 1, spec.dtype)


def _check_training_is_stated(step: Step) -> None:
    for name in step.learning:
        own = set(map(id, step._networks.layers(name)))
        called = [layer for layer in step._calls.unstated if id(layer) in own]
        for layer in (inner for outer in called for inner in all_layers(outer)):
            if layer.trainable and _differs_in_training(layer):
                raise ValueError(
                    f"The network {name!r} is called without `training`, so its "
                    f"{type(layer).__name__} '{layer.name}' would run as in inference while it "
                    "learns. Pass `training=step.training`, or `training=False` if that is meant."
                )


def _differs_in_training(layer: keras.Layer) -> bool:
    if isinstance(layer, _HAVE_STATISTICS):
        return True
    amounts = [vars(layer).get(name) for name in _AMOUNTS_OF_NOISE]
    amounts = [amount for amount in amounts if isinstance(amount, int | float)]
    draws = any(isinstance(x, keras.random.SeedGenerator) for x in vars(layer).values())
    takes_training = "training" in inspect.signature(layer.call).parameters
    return draws and takes_training and (any(amounts) or not amounts)


class _Unusable:
    """Stands in for sample weights, and makes whatever computes with them fail."""


def _check_weights_are_used(
    trainer: keras.Model, data: Nested, phases: Sequence[Phase | None]
) -> None:
    """Raises if every phase can be computed without looking at the batch's sample weights."""
    batch = trainer._batch(data)
    if not isinstance(batch, tuple) or len(batch) != 3 or batch[2] is None:
        return

    def compute(phase: Phase | None, data: Nested) -> None:
        x, y, weights = data
        unusable = keras.tree.map_structure(lambda _: _Unusable(), weights)
        objectives.compute(*_begin(trainer, (x, y, unusable), phase))

    try:
        for phase in phases:
            _run(trainer, data, functools.partial(compute, phase))
    except Exception:
        return
    raise ValueError(
        "The data has sample weights, or `fit` a `class_weight`, but `compute_objectives` never "
        "uses them. They are the third part of `batch`: multiply the objectives by it."
    )
