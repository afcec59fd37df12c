"""The alternating GAN trainer."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasx import _checks, _models, _optimizers, _variables
from kerasx._config import register
from kerasx._keras import models
from kerasx._types import Nested, Tensor
from kerasx.backends import backend
from kerasx.fitting.lengths import Alternating, Epochs
from kerasx.fitting.order import BringsCallbacks
from kerasx.gan import checks, losses
from kerasx.gan import penalties as known_penalties
from kerasx.gan.noise import Purpose, Stream
from kerasx.gan.objective import Batch, Objective
from kerasx.gan.plan import Plan, PlanKeeper, remainder
from kerasx.training.losses import examples_in
from kerasx.training.phase import Phase, run_phases
from kerasx.training.trainer import Trainer, scaled_if_needed

_NETWORKS = ("generator", "discriminator")
_SMOOTHABLE = ("non_saturating", "minimax", "least_squares")
_GENERATE_AT_ONCE = 512


class _MeanOrNaN(keras.metrics.Mean):
    """Keras's mean of nothing is 0, which would pass for a loss."""

    def result(self) -> Tensor:
        return ops.where(self.count.value > 0, super().result(), np.nan)


@register
class AlternatingGAN(Trainer, BringsCallbacks, Alternating):
    """Trains a generator against a discriminator. Calling it calls the generator.

    Args:
        generator: Maps noise, or `[noise, labels]`, to examples.
        discriminator: Maps examples, or `[examples, labels]`, to logits.
        latent_dim: The width of the noise.
        discriminator_steps: The `k` of `alternation`.
        alternation: With "steps", every batch updates the discriminator, and every k-th the
            generator too. With "epochs", epochs take turns: one trains the discriminator alone,
            and the next spends one batch on the generator after every k. With "simultaneous",
            both learn from one forward pass.
        noise: "normal", or "uniform" from -1 to 1.
        conditional: Whether the networks take the labels of `(x, labels)` data. By default, if
            the generator has two inputs.
        seed: Decides the noise.
        **kwargs: For `keras.Model`, such as `name`.
    """

    _checked: tuple[object, bool] | None = None

    def __init__(
        self,
        generator: keras.Model,
        discriminator: keras.Model,
        latent_dim: int,
        discriminator_steps: int = 1,
        alternation: str = "steps",
        *,
        noise: str = "normal",
        conditional: bool | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        checks.check_networks(generator, discriminator)
        if conditional is None:
            conditional = len(getattr(generator, "inputs", ())) == 2
        with backend.scope(generator):
            super().__init__(**kwargs)
            self.generator, self.discriminator = generator, discriminator
            self.latent_dim = _checks.integer("latent_dim", latent_dim, at_least=1)
            self.noise = _checks.choice("noise", noise, ("normal", "uniform"))
            self.conditional = _checks.boolean("conditional", conditional)
            self.seed = _checks.integer("seed", seed)
            self._plan = Plan(alternation, discriminator_steps)
            self.alternation, self.discriminator_steps = alternation, self._plan.k
            self._generator_loss = _MeanOrNaN("generator_loss", "float32")
            self._discriminator_loss = keras.metrics.Mean("discriminator_loss", "float32")
            self._real_accuracy = keras.metrics.Mean("real_accuracy", "float32")
            self._fake_accuracy = keras.metrics.Mean("fake_accuracy", "float32")
            self._test_batches = keras.metrics.Sum("test_batches", "float32")
            # A subclass's input methods may need attributes that it has yet to set.
            if type(self) is AlternatingGAN and not self.conditional:
                checks.check_shapes(self, None, None)
        self.built = True

    def sample_noise(self, stream: Stream) -> Tensor:
        """Override for other noise. `stream.normal(n)` and `.uniform(n)` give n per example."""
        if self.noise == "uniform":
            return 2 * stream.uniform(self.latent_dim) - 1
        return stream.normal(self.latent_dim)

    def generator_inputs(self, noise: Tensor, labels: Nested, training: bool) -> Nested:
        """Override to feed the generator in another way. `labels` is None unless conditional."""
        return noise if labels is None else [noise, labels]

    def discriminator_inputs(self, examples: Tensor, labels: Nested, training: bool) -> Nested:
        """Override to feed the discriminator in another way, as with augmentation if `training`."""
        return examples if labels is None else [examples, labels]

    def compute_losses(self, real_logits: Tensor, fake_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Override for other losses. Returns the discriminator's and the generator's, unreduced."""
        loss = self.loss
        function = getattr(losses, loss) if isinstance(loss, str) else loss
        smoothing = [self._label_smoothing] if self._label_smoothing else []
        return function(real_logits, fake_logits, *smoothing)

    def compile(  # type: ignore[override]
        self,
        generator_optimizer: Any,
        discriminator_optimizer: Any,
        loss: str | Callable[[Any, Any], tuple[Any, Any]] = "non_saturating",
        *,
        label_smoothing: float = 0.0,
        penalties: Mapping[str, float] | None = None,
        penalty_every: int = 1,
        steps_per_execution: int | str = "auto",
        jit_compile: bool | str = "auto",
        run_eagerly: bool = False,
    ) -> None:
        """Configures training.

        Args:
            generator_optimizer: An optimizer, its name, or a factory.
            discriminator_optimizer: Another.
            loss: A name from `kerasx.gan.losses`, or a function like those.
            label_smoothing: Lowers the label of real examples, for the losses that have one.
            penalties: The weight of each of "wgan_gp", "r1" and "r2" that is wanted.
            penalty_every: Applies them on every n-th discriminator batch only, times n.
            steps_per_execution: "auto" runs many steps a call, unless a callback watches batches.
            jit_compile: "auto" also uses XLA on a CPU, for networks of dense layers.
            run_eagerly: As in Keras.
        """
        if getattr(loss, "__module__", None) == losses.__name__:
            loss = loss.__name__  # type: ignore[union-attr]
        if isinstance(loss, keras.Loss) or not callable(loss):
            _checks.choice("loss", loss, losses.__all__)
        self._label_smoothing = _checks.number(
            "label_smoothing", label_smoothing, at_least=0, below=1
        )
        if self._label_smoothing and loss not in _SMOOTHABLE:
            _checks.refuse(
                "label_smoothing", f"0 unless the loss is in {_SMOOTHABLE}", label_smoothing
            )
        if not isinstance(penalties, Mapping | None):
            _checks.refuse("penalties", "a dict such as {'r1': 10.0}", penalties)
        self._penalties = {
            _checks.choice("penalties", name, known_penalties.BY_NAME): _checks.number(
                f"penalties[{name!r}]", weight, at_least=0
            )
            for name, weight in (penalties or {}).items()
        }
        self._penalty_every = _checks.integer("penalty_every", penalty_every, at_least=1)
        parts = {}
        with backend.scope(self):
            for name, given in zip(
                _NETWORKS, (generator_optimizer, discriminator_optimizer), strict=True
            ):
                optimizer = _optimizers.make_optimizer(f"{name}_optimizer", given)
                parts[name] = scaled_if_needed(optimizer, self)
        if _optimizers.share_parts(parts.values()):
            raise ValueError(
                "`generator_optimizer` and `discriminator_optimizer` are the same object, but each "
                "network needs its own state. Make two, or pass a factory."
            )
        self._compile_group(parts, steps_per_execution, jit_compile, run_eagerly)
        self.loss = loss
        networks = (self.generator, self.discriminator)
        if all(layer.built for network in networks for layer in models.all_layers(network)):
            self._build_optimizers()

    @property
    def generator_optimizer(self) -> keras.Optimizer:
        return self.optimizer.optimizers[0]

    @property
    def discriminator_optimizer(self) -> keras.Optimizer:
        return self.optimizer.optimizers[1]

    def call(self, inputs: Nested, training: bool = False) -> Nested:
        return _models.call(self.generator, inputs, training)

    def generate(self, count: int, labels: Nested = None, seed: int | None = None) -> np.ndarray:
        """Returns `count` examples. The same seed gives the same noise.

        Args:
            count: How many.
            labels: One for each, if the GAN is conditional.
            seed: By default the GAN's own.
        """
        count = _checks.integer("count", count, at_least=1)
        seed = self.seed if seed is None else _checks.integer("seed", seed)
        if not self.conditional and labels is not None:
            _checks.refuse("labels", "None, since the GAN is not conditional", labels)
        if self.conditional and np.shape(labels)[:1] != (count,):
            _checks.refuse("labels", f"an array of {count} labels for this conditional GAN", labels)
        parts = []
        for start in range(0, count, _GENERATE_AT_ONCE):
            size = min(_GENERATE_AT_ONCE, count - start)
            noise = self.sample_noise(Stream(seed, Purpose.GENERATE, 0, start, size))
            some = (
                None if labels is None else ops.convert_to_tensor(np.asarray(labels)[start:][:size])
            )
            parts.append(_variables.to_numpy(self(self.generator_inputs(noise, some, False))))
        return np.concatenate(parts)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        if self.alternation == "epochs":
            raise ValueError("alternation='epochs' needs `fit`: single batches have no epochs.")
        return super().train_on_batch(*args, **kwargs)

    @property
    def metrics(self) -> list[keras.Metric]:
        ours = [self._discriminator_loss, self._generator_loss, self._real_accuracy]
        ours += [self._fake_accuracy, self._test_batches]
        return _variables.without(
            _variables.unique([*ours, *super().metrics]), [_models.loss_tracker(self)]
        )

    def get_metrics_result(self) -> dict[str, Tensor]:
        return {k: v for k, v in super().get_metrics_result().items() if k != "test_batches"}

    def get_config(self) -> dict[str, Any]:
        names = [*_NETWORKS, "latent_dim", "discriminator_steps", "alternation", "noise"]
        names += ["conditional", "seed", "name"]
        return keras.saving.serialize_keras_object({name: getattr(self, name) for name in names})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "AlternatingGAN":
        networks = {name: keras.saving.deserialize_keras_object(config[name]) for name in _NETWORKS}
        return cls(**config | networks)

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        return self._serialized_settings(
            generator_optimizer=self.generator_optimizer,
            discriminator_optimizer=self.discriminator_optimizer,
            loss=self.loss,
            label_smoothing=self._label_smoothing,
            penalties=dict(self._penalties),
            penalty_every=self._penalty_every,
        )

    def compile_from_config(self, config: dict[str, Any]) -> None:
        AlternatingGAN.compile(self, **keras.saving.deserialize_keras_object(config))

    def _brought_callbacks(self) -> list[keras.callbacks.Callback]:
        return [PlanKeeper(self._plan)]

    def _batches_by_optimizer(self, coming: Sequence[Epochs]) -> dict[keras.Optimizer, int]:
        return dict(zip(self.optimizer.optimizers, self._plan.shares(coming), strict=True))

    def _wrapped_models(self) -> list[keras.Model]:
        return [self.generator]

    def _build_optimizers(self) -> None:
        checks.check_trainable(self)
        with backend.scope(self):
            for name, optimizer in zip(_NETWORKS, self.optimizer.optimizers, strict=True):
                if not optimizer.built:
                    optimizer.build(getattr(self, name).trainable_weights)
        self.optimizer.build([])

    def _prepare(self, get_batch: Callable[[], Nested]) -> None:
        real, labels, _ = self._unpack(get_batch())
        if not isinstance(real, keras.KerasTensor):
            raise ValueError(f"A GAN's examples must be one array. Received: {real}")
        if (signature := (real.shape[1:], labels is None)) != self._checked:
            with backend.scope(self):
                checks.check_shapes(self, real, labels)
            self._checked = signature
        self._build_optimizers()
        backend.check(self, self.optimizer.optimizers)

    def _unpack(self, data: Nested) -> Batch:
        real, labels, weights = keras.utils.unpack_x_y_sample_weight(data)
        if self.conditional and labels is None:
            raise ValueError("A conditional GAN needs `(x, labels)` data, and there are no labels.")
        return Batch(real, labels if self.conditional else None, weights)

    def _stream(self, purpose: Purpose, count: keras.Variable, batch: Batch) -> Stream:
        size = examples_in(batch.real)
        return Stream(self.seed, purpose, backend.read(count), backend.batch_offset(), size)

    def _generator_sees_real(self) -> bool:
        loss = self.loss
        return loss == "relativistic" or not (
            isinstance(loss, str) and self._is_stock("compute_losses")
        )

    def _is_stock(self, method: str) -> bool:
        return getattr(type(self), method) is getattr(AlternatingGAN, method)

    def _train(self, data: Nested) -> dict[str, Tensor]:
        update = functools.partial(self._update, self._unpack(data))
        self._plan.run(
            self,
            discriminator=lambda: update("discriminator"),
            generator=lambda: update("generator"),
            both=lambda: update("discriminator", "generator"),
        )
        return self.get_metrics_result()

    def _update(self, batch: Batch, *learners: str) -> None:
        """Updates the named networks from one forward pass."""
        counters = [getattr(self._plan, f"{name}_batches") for name in learners]
        phases = [
            Phase(
                getattr(self, name).trainable_weights,
                getattr(self, f"{name}_optimizer"),
                getattr(self, f"_{name}_loss"),
            )
            for name in learners
        ]

        def run(penalize: bool) -> None:
            def forward() -> tuple[list[Any], Any]:
                noise = self._stream(Purpose[learners[0].upper()], counters[0], batch)
                mix = self._stream(Purpose.PENALTY, counters[0], batch) if penalize else None
                found, logits = Objective(self, batch, learners).compute(noise, mix)
                return [found[name] for name in learners], logits

            logits = run_phases(self, phases, forward, examples_in(batch.real))
            if "discriminator" in learners:
                self._track_accuracy(*logits)

        penalized = bool(self._penalties) and "discriminator" in learners
        if penalized and self._penalty_every > 1:
            due = remainder(counters[0], self._penalty_every) == 0
            backend.branch(self, due, lambda: run(True), lambda: run(False))
        else:
            run(penalized)
        for counter in counters:
            counter.assign_add(1)

    def _test(self, data: Nested) -> dict[str, Tensor]:
        batch = self._unpack(data)
        noise = self._stream(Purpose.EVALUATION, self._test_batches.total, batch)
        found, logits = Objective(self, batch, ()).compute(noise, None)
        for name, loss in found.items():
            getattr(self, f"_{name}_loss").update_state(loss, examples_in(batch.real))
        self._track_accuracy(*logits)
        self._test_batches.update_state(1.0)
        return self.get_metrics_result()

    def _track_accuracy(self, real_logits: Tensor, fake_logits: Tensor) -> None:
        border = 0.5 if self.loss == "least_squares" else 0.0
        self._real_accuracy.update_state(ops.cast(real_logits > border, "float32"))
        self._fake_accuracy.update_state(ops.cast(fake_logits <= border, "float32"))
