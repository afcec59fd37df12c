"""The base of models that have several optimizers: `Trainer` and `Ensemble`."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasx._keras import models
from kerasx._keras.seeds import Seeded
from kerasx._util import _checks
from kerasx._util._types import Nested, Tensor
from kerasx.backends import backend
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
        is_auto = steps_per_execution == "auto"
        if not is_auto:
            _checks.integer("steps_per_execution", steps_per_execution, at_least=1)
        asked = {"steps_per_execution": steps_per_execution, "jit_compile": jit_compile}
        object.__setattr__(self, "_asked", asked)  # Keras would wrap it, and save what is in it.
        Model.compile(
            self,
            lambda: Group(parts),
            steps_per_execution=1 if is_auto else steps_per_execution,
            jit_compile=jit_compile,
            run_eagerly=run_eagerly,
            auto_scale_loss=False,
            **kwargs,
        )

    def _serialized_settings(self, **settings: Any) -> dict[str, Any]:
        """The compile config: `settings`, and how steps are run, as the user asked for it."""
        how = {**self._asked, "run_eagerly": self.run_eagerly}
        return keras.saving.serialize_keras_object(settings | how)


def scaled_if_needed(optimizer: keras.Optimizer, network: keras.Model) -> keras.Optimizer:
    """The optimizer with its own loss scale, if the network computes in float16."""
    half = any(layer.dtype_policy.name == "mixed_float16" for layer in models.all_layers(network))
    if half and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return keras.optimizers.LossScaleOptimizer(optimizer)
    return optimizer
