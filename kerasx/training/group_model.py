"""The base of models that have several optimizers: `Trainer` and `Ensemble`."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import keras
import numpy as np

from kerasx._keras import functions, models
from kerasx._keras.seeds import Seeded
from kerasx._util import _checks
from kerasx._util._types import Arguments, Context, Nested, Tensor
from kerasx.backends import backend
from kerasx.data.batching import batch_bytes
from kerasx.loop.arguments import named_arguments
from kerasx.loop.order import flatten, watches_batches
from kerasx.optimizers.group import Group
from kerasx.step import skipping
from kerasx.training.model import Model


class GroupModel(Seeded, Model):
    """A model with a group of optimizers, whose steps are written once for all backends.

    Subclasses implement `_train(data)` and `_test(data)`, which assign to variables freely.
    """

    steps_per_execution: int
    _is_from_config = False

    def train_step(self, *args: Any) -> Nested:
        """One batch of training. It takes `data`, or on JAX `state, data`, as Keras's does."""

        def train(data: Nested) -> dict[str, Tensor]:
            with skipping.dropping_statistics(self, self.optimizer.optimizers):
                return self._train(data)

        return backend.run_step(self, train, args)

    def test_step(self, *args: Any) -> Nested:
        """One batch of evaluation. It takes what `train_step` takes."""
        return backend.run_step(self, self._test, args)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As `keras.Model.fit`."""
        arguments = named_arguments(keras.Model.fit, args, kwargs)
        listed = list(flatten(arguments.get("callbacks")))
        if (steps := self._steps_for(listed, arguments)) != self.steps_per_execution:
            self.steps_per_execution = steps
            functions.forget(self)
        return super().fit(**arguments)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        arguments = named_arguments(keras.Model.evaluate, args, kwargs)
        context: Context = nullcontext()
        if self._most_steps and self.steps_per_execution > 1:
            overshoots = (arguments.get("steps") or 0) % self.steps_per_execution
            if overshoots or any(map(watches_batches, flatten(arguments.get("callbacks")))):
                context = self._in_single_steps("test")
            elif self._most_for(arguments) < self.steps_per_execution:
                context = self._in_single_steps()
        with context:
            return super().evaluate(**arguments)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        # Keras unrolls the steps of `predict`, so many at once would only slow its tracing.
        with self._in_single_steps() if self._most_steps else nullcontext():
            return super().predict(*args, **kwargs)

    def _in_single_steps(self, *remade: str) -> Context:
        return functions.set_aside(self, *remade, steps_per_execution=1)

    def save_own_variables(self, store: Any) -> None:
        """Also writes a default seed, unless it is 0. Keras calls it when saving."""
        super().save_own_variables(store)
        if self._has_default_seed and self.seed:
            store["seed"] = np.array([self.seed], "int64")

    def load_own_variables(self, store: Any) -> None:
        """Also reads a default seed. Keras calls it when loading."""
        found = {key: store[key] for key in list(store.keys())}
        seed = int(found.pop("seed", [0])[0])
        if self._is_from_config:  # `load_weights` starts a new run, which has a seed of its own.
            self._restore_seed(seed)
        super().load_own_variables(found)

    def _train(self, data: Nested) -> dict[str, Tensor]:
        raise NotImplementedError

    def _test(self, data: Nested) -> dict[str, Tensor]:
        raise NotImplementedError

    def _compile_group(
        self,
        parts: Mapping[str, keras.Optimizer],
        steps_per_execution: int | str,
        jit_compile: bool | str,
        run_eagerly: bool,
        **kwargs: Any,
    ) -> None:
        backend.check(self, list(parts.values()))
        self._most_steps = backend.steps_per_call if steps_per_execution == "auto" else None
        self._asked_jit = jit_compile
        if not self._most_steps:
            _checks.integer("steps_per_execution", steps_per_execution, at_least=1)
        Model.compile(
            self,
            lambda: Group(parts),
            steps_per_execution=1 if self._most_steps else steps_per_execution,
            jit_compile=jit_compile,
            run_eagerly=run_eagerly,
            auto_scale_loss=False,
            **kwargs,
        )
        if jit_compile == "auto" and not run_eagerly and backend.prefers_xla(self):
            with warnings.catch_warnings(action="ignore"):  # Keras declines where XLA cannot run.
                self.jit_compile = True

    def _serialized_settings(self, **settings: Any) -> dict[str, Any]:
        """The compile config: `settings`, and how steps are run, as the user asked for it."""
        steps = "auto" if self._most_steps else self.steps_per_execution
        how = {
            "steps_per_execution": steps,
            "jit_compile": self._asked_jit,
            "run_eagerly": self.run_eagerly,
        }
        return keras.saving.serialize_keras_object(settings | how)

    def _steps_for(self, listed: Sequence[Any], arguments: Arguments) -> int:
        """The largest `steps_per_execution` that changes nothing the user sees or gets."""
        if not self._most_steps:
            return self.steps_per_execution
        watched = self.run_eagerly or any(map(watches_batches, listed))
        most = 1 if watched else self._most_for(arguments)
        # `evaluate` overshoots a number of steps that `steps_per_execution` does not divide.
        count = arguments.get("validation_steps") or 0
        return max(steps for steps in range(1, most + 1) if count % steps == 0)

    def _most_for(self, arguments: Arguments) -> int:
        """The largest `steps_per_execution` that suits the data of a `fit` or `evaluate`."""
        size, x = arguments.get("batch_size"), arguments.get("x")
        own = x if arguments.get("y") is None else (x, arguments["y"])
        held_out = own if arguments.get("validation_split") else arguments.get("validation_data")
        each = [(own, size)]
        if held_out is not None:
            each.append((held_out, arguments.get("validation_batch_size") or size))
        return min(backend.most_steps(self, partial(batch_bytes, *data)) for data in each)


def scaled_if_needed(optimizer: keras.Optimizer, network: keras.Model) -> keras.Optimizer:
    """The optimizer with its own loss scale, if the network computes in float16."""
    half = any(layer.dtype_policy.name == "mixed_float16" for layer in models.all_layers(network))
    if half and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return keras.optimizers.LossScaleOptimizer(optimizer)
    return optimizer
