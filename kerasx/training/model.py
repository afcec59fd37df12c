"""A `keras.Model` that is right on any number of replicas."""

import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from kerasx._keras import clocks, models
from kerasx._util import _checks, _optimizers
from kerasx._util._config import register
from kerasx._util._types import Nested
from kerasx.backends import backend
from kerasx.loop import tasks
from kerasx.loop.arguments import named_arguments
from kerasx.step import builder, updates
from kerasx.training import losses, signature, steps, untargeted

_Building: Any = type("Building", (), models.build_hooks(lambda model, get: model._prepare(get)))


def _is_graph(args: Any, kwargs: Any) -> bool:
    return len(args) == 2 or "outputs" in kwargs


@register
class Model(_Building, keras.Model):
    """A `keras.Model` that trains to the same weights on one device, several, or several machines.

    Use it in place of `keras.Model` when you train on more than one device. Make one with
    `Model(inputs, outputs)`, by subclassing, or from an existing model with `Model.adopt`. Do so
    inside the scope of the distribution strategy, and make the optimizer there too, or give
    `compile` a function that makes it.

    Write any `compute_loss` or `train_step` as for one device: the loss is a mean over the examples
    that the method gets, and is not divided by the number of replicas. kerasx weights each
    replica's gradient by its share of the batch, and sums the gradients before the optimizer clips
    or accumulates them.

    With several workers, only the chief prints and writes files. `kerasx.distribute` has the rules
    for workers and their data.

    Under gradient accumulation, micro-batches give the update of one whole batch, and any learning
    rate schedule counts updates. Each micro-batch counts by its examples, by its unmasked
    positions, or by its sample weights if the loss is divided by those. A loss with
    `reduction="sum"` is summed. Trainers, GANs and ensembles do the same.

    Limits of accumulation:

    - A micro-batch has one weight, set by the first masked loss, or else by the first loss that is
        a mean. If micro-batches differ, the update is only approximate for a term that is divided
        by something else: an output with another mask or reduction, or `add_loss` beside a mask.
    - `add_loss` counts as a sum if all compiled losses are sums, and otherwise as a mean.
    - In a `Trainer` the weight is the number of examples, so return an objective for each example.
    - A `train_step` that computes its own gradients keeps Keras's equal weights.
    - BatchNorm still sees one micro-batch at a time.
    - kerasx warns if a `fit` is too short for one update.

    Args:
        *args: `inputs` and `outputs` for a functional model, as for `keras.Model`.
        **kwargs: The keyword arguments of `keras.Model`, such as `name`.

    Examples:
        >>> inputs = keras.Input((1,))
        >>> outputs = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")(inputs)
        >>> model = kerasx.Model(inputs, outputs)
        >>> model.compile(lambda: keras.optimizers.SGD(0.25), "mse")
        >>> history = model.fit(np.ones((4, 1)), np.ones((4, 1)), epochs=3, verbose=0)
        >>> [round(loss, 4) for loss in history.history["loss"]]
        [1.0, 0.25, 0.0625]
    """

    # These two make it a `Driven` for the backends.
    _asked: Mapping[str, Any] = types.MappingProxyType({})
    _asks_for_xla = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is Model and _is_graph(args, kwargs):
            cls = Functional
        return super().__new__(cls, *args, **kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not _is_graph(args, kwargs):
            super().__init__(*args, **kwargs)
            return
        # Keras would turn every base class into a Functional one, this shared class included.
        _make_functional(type(self))
        models.Functional.__init__(self, *args, **kwargs)

    @staticmethod
    def adopt(model: keras.Model) -> "Model":
        """Turns an existing Keras model into a `kerasx.Model`, without copying its weights.

        Args:
            model: A sequential, functional or subclassed `keras.Model`.

        Returns:
            A `kerasx.Model` that shares the layers of `model`, and has yet to be compiled. If
                `model` already is a `kerasx.Model`, it is returned as it is.

        Raises:
            ValueError: If `model` overrides `compute_loss`, `compute_metrics`, `train_step` or
                `test_step`, or is a keras-hub task with a preprocessor. Adopting would lose these.

        Examples:
            >>> stock = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
            >>> model = kerasx.Model.adopt(stock)
            >>> model.weights[0] is stock.weights[0]
            True
        """
        if not isinstance(model, keras.Model):
            _checks.refuse("model", "a keras.Model", model)
        if isinstance(model, Model):
            return model
        for method in ("compute_loss", "compute_metrics", "train_step", "test_step"):
            if getattr(type(model), method) is not getattr(keras.Model, method):
                raise ValueError(
                    f"{type(model).__name__} overrides `{method}`, which adopting would lose. "
                    "Derive it from `kerasx.Model` in place of `keras.Model`."
                )
        if tasks.is_task(model) and getattr(model, "preprocessor", True) is not None:
            raise ValueError(
                f"{type(model).__name__} runs its preprocessor in `fit`, which adopting would "
                "lose. kerasx's callbacks and optimizers work on the task as it is. To adopt it, "
                "set `task.preprocessor = None`, and map the preprocessor over the data yourself."
            )
        with backend.scope(model):
            if type(model) in (keras.Sequential, models.Functional) and hasattr(model, "inputs"):
                return Model(*models.graph(model), name=model.name)
            return Adopted(model)

    def compile(self, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> None:
        """Configures training, as `keras.Model.compile` does.

        On several TensorFlow replicas, `jit_compile=True` compiles each replica's forward and
        backward pass, and the gradients are summed and applied outside XLA. kerasx warns, and
        trains without XLA, in two cases:

        - The replicas exchange values within a pass, as for a masked loss, a synchronized BatchNorm
            or `global_batch`.
        - Your `train_step` computes its own gradients. One that calls `super().train_step` is
            compiled.

        Args:
            optimizer: An optimizer, its name, or a function without arguments that makes one. The
                function is called inside the scope of the model's distribution strategy.
            *args: The further arguments of `keras.Model.compile`, beginning with `loss`.
            **kwargs: Its keyword arguments, such as `metrics` and `jit_compile`.
        """
        given = named_arguments(keras.Model.compile, (optimizer, *args), kwargs)
        asks = given.get("jit_compile", "auto") not in ("auto", False, None)
        self._asks_for_xla = asks and not given.get("run_eagerly")
        if self._asks_for_xla and keras.backend.backend() == "tensorflow":
            updates.extend_stock_step()
        with backend.scope(self), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not supported with a multi-replica")
            if optimizer is not None:
                optimizer = _optimizers.make_optimizer("optimizer", optimizer)
                backend.check(self, [optimizer])
            super().compile(optimizer, *args, **kwargs)
        losses.share_between_replicas(self)
        for part in _optimizers.all_optimizers(self, deep=False):
            clocks.count_updates(part)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if type(self).compile is not Model.compile:
            super().compile_from_config(config)  # Warns that it cannot know the arguments.
            return
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None and self.built:
            self.optimizer.build(self.trainable_variables)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Nested = None,
        **kwargs: Any,
    ) -> Any:
        """Writes the model for inference, as `keras.Model.export` does.

        Args:
            filepath: Where to write.
            format: One of the formats of `keras.Model.export`.
            verbose: Whether to print a description of the artifact.
            input_signature: The shapes and types of the inputs. By default, an adopted model, a
                GAN or an ensemble takes them from the models that it wraps. If all of those are
                subclassed, it takes floats of the shapes that they were built for. Give it for
                another dtype, or for an axis of variable length.
            **kwargs: Options of the format.
        """
        if (
            input_signature is None
            and self._wrapped_models()
            and (inputs := _inputs(self)) is not None
        ):
            input_signature = [inputs]
        return super().export(filepath, format, verbose, input_signature, **kwargs)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As `keras.Model.fit`."""
        untargeted.refuse_weights(named_arguments(keras.Model.fit, args, kwargs))
        return super().fit(*args, **kwargs)

    def make_train_function(self, force: bool = False) -> None:
        builder.make_train_function(self, force)

    def make_test_function(self, force: bool = False) -> None:
        builder.make_test_function(self, force)

    def get_metrics_result(self) -> dict[str, Any]:
        found = super().get_metrics_result()
        if keras.backend.backend() != "torch":
            return found
        # The result of a `Sum` is its very variable, which validation would go on to overwrite.
        return {k: keras.ops.copy(v) if keras.ops.is_tensor(v) else v for k, v in found.items()}

    def _wrapped_models(self) -> Sequence[keras.Model]:
        """The models to which `call` hands its inputs as they are."""
        return ()

    def _prepare(self, get_batch: Callable[[], Nested]) -> None:
        """Builds and checks ahead of `fit` or `evaluate`. `get_batch()` is a symbolic batch."""
        steps.prepare(self, get_batch)


@register
class Functional(Model, models.Functional):
    """What `kerasx.Model(inputs, outputs)` makes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


@register
class Adopted(Model):
    """Runs a model that is not a graph of layers."""

    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        super().__init__(**{"name": model.name, "dtype": model.dtype_policy} | kwargs)
        self.model = model
        self.built = model.built

    def call(self, inputs: Nested, training: bool = False) -> Nested:
        return models.call(self.model, inputs, training)

    def get_config(self) -> dict[str, Any]:
        return {"model": keras.saving.serialize_keras_object(self.model), "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Adopted":
        return cls(keras.saving.deserialize_keras_object(config["model"]), name=config["name"])

    def _wrapped_models(self) -> Sequence[keras.Model]:
        return [self.model]


def _inputs(model: keras.Model) -> Nested:
    networks = model._wrapped_models() if isinstance(model, Model) else ()
    found = signature.most_exact([_inputs(network) for network in networks])
    return signature.inputs_of(model) if found is None else found


def _make_functional(cls: type) -> None:
    """Puts `Functional` in the place of `Model` among the bases of a user's subclass."""
    if issubclass(cls, Functional):
        return
    for base in cls.__bases__:
        if base is not Model and issubclass(base, Model):
            _make_functional(base)
    cls.__bases__ = tuple(Functional if base is Model else base for base in cls.__bases__)
