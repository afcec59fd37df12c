"""The alternating GAN trainer."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasx._keras import models
from kerasx._util import _checks, _variables
from kerasx._util._config import register
from kerasx._util._types import Nested, Tensor
from kerasx.backends import backend
from kerasx.gan import checks, losses, objective, structures
from kerasx.gan import penalties as known_penalties
from kerasx.gan.augmentation import DiffAugment
from kerasx.gan.noise import Purpose, Stream
from kerasx.gan.objective import Batch, Objective
from kerasx.gan.plan import Plan, PlanKeeper
from kerasx.training import untargeted
from kerasx.training.networks import Networks
from kerasx.training.plan import Phase, remainder
from kerasx.training.step import Step
from kerasx.training.trainer import Trainer

_NETWORKS = ("generator", "discriminator")
_SMOOTHABLE = ("non_saturating", "minimax", "least_squares")
# Losses under which the sign of a logit does not tell real from fake.
_NO_BORDER = ("wasserstein", "relativistic")
_GENERATE_AT_ONCE = 512


@register
class AlternatingGAN(Trainer):
    """Trains a generative adversarial network (Goodfellow et al. 2014).

    The generator turns noise into examples, and the discriminator learns to tell those from real
    ones. Give `compile` an optimizer for each, and `fit` the real examples, with their labels if
    the GAN is conditional. `generate` then draws samples. Calling the GAN, `predict` and `export`
    use the generator. For a GAN that does not start from noise, subclass `kerasx.Trainer`.

    The logs hold `discriminator_loss`, `generator_loss`, `learning_rate_discriminator` and
    `learning_rate_generator`. `real_accuracy` and `fake_accuracy` are the shares of real and of
    generated examples that the discriminator classifies correctly. There is no `loss`, so give
    callbacks a `monitor`.

    Details:

    - An epoch that never updates the generator logs no `generator_loss`. `learning_rate` repeats
        the generator's. Validation uses the same noise each time, and leaves out the penalties.
    - Schedules and annealing callbacks count each network's own updates, so the generator's rate
        falls more slowly if it is updated less often. To anneal both alike, as Goodfellow et al.
        do, give the callback `clock="batches"`.
    - The exported generator takes what `generator_inputs` returns, so its caller supplies the
        noise. The `batch_norm_data` of a callback that averages the generator is such input too.
    - `keras.layers.SpectralNormalization` trains to other weights on JAX. JAX differentiates
        through the normalization, while TensorFlow and torch take the gradient with respect to the
        normalized kernel.
    - In a subclass, every trainable weight must be in one of the two networks. Its own `add_loss`
        counts for each network that the pass updates. It may wrap `super().train_step`, with
        Keras's signature for the backend. To load it, register it with
        `keras.saving.register_keras_serializable()`.

    Args:
        generator: A model that maps noise, or `[noise, labels]`, to examples. Examples and labels
            may each be one array, or a dict or list of arrays. Its output must be nested like the
            real examples.
        discriminator: A model that maps examples, or `[examples, labels]`, to logits, which are
            higher for real examples. It may return one tensor, or a dict or list of them. If a dict
            has the key "logits", only that entry counts as logits.
        latent_dim: The number of noise values for each example, at most 2**26.
        discriminator_steps: The number `k` of discriminator updates for each generator update.
        alternation: How the networks take turns. With "steps", every batch updates the
            discriminator, and every k-th batch then updates the generator too, counting across
            epochs. With "epochs", the first epoch, the third and so on train the discriminator
            alone. In the epochs between, k batches go to the discriminator and then one to the
            generator, so an epoch needs more than k batches. With "simultaneous", both are updated
            from one forward pass, and k must be 1.
        noise: "normal" for standard normal noise, or "uniform" for noise from -1 to 1.
        conditional: Whether both networks get the labels of `(x, labels)` data. By default it is
            true if the generator has two inputs, or has more and `generator_inputs` is not
            overridden.
        seed: The seed of the noise. By default it is the one given to
            `keras.utils.set_random_seed`, or else 0, and is saved with the GAN. The noise is the
            same on every backend and on any number of devices.
        augmentation: A `DiffAugment`, which alters real and generated images before the
            discriminator sees them in training.
        **kwargs: The keyword arguments of `keras.Model`, such as `name`.

    Attributes:
        generator: The generator.
        discriminator: The discriminator.

    Raises:
        ValueError: If the discriminator ends in a sigmoid or softmax, or if the networks do not fit
            `latent_dim` or each other. `fit` checks the shapes for a conditional GAN or subclass.

    Examples:
        >>> generator = keras.Sequential([keras.layers.Dense(2)])
        >>> discriminator = keras.Sequential([keras.layers.Dense(1)])
        >>> gan = kerasx.gan.AlternatingGAN(generator, discriminator, 3, discriminator_steps=2)
        >>> gan.compile("adam", "adam", loss="hinge")
        >>> history = gan.fit(np.ones((32, 2)), batch_size=4, verbose=0)
        >>> int(gan.discriminator_optimizer.iterations.numpy())
        8
        >>> int(gan.generator_optimizer.iterations.numpy())
        4
        >>> gan.generate(5).shape
        (5, 2)
    """

    _plan: Plan
    _checked = ""
    _generated = 0  # The calls of `generate` without a seed.
    _is_loading = False
    _widens_outputs = False  # The methods below get examples in the generator's own precision.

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
        seed: int | None = None,
        augmentation: DiffAugment | None = None,
        **kwargs: Any,
    ) -> None:
        checks.check_networks(generator, discriminator)
        if conditional is None:
            inputs = len(getattr(generator, "inputs", ()))
            conditional = inputs == 2 or (inputs > 2 and self._is_stock("generator_inputs"))
        if not isinstance(augmentation, DiffAugment | None):
            _checks.refuse("augmentation", "None or a kerasx.gan.DiffAugment", augmentation)
        with backend.scope(generator):
            # Skips `Trainer.__init__`: stored files find the networks under these two attributes.
            super(Trainer, self).__init__(**kwargs)
            self.generator, self.discriminator = generator, discriminator
            self.latent_dim = _checks.integer("latent_dim", latent_dim, at_least=1, at_most=2**26)
            self.noise = _checks.choice("noise", noise, ("normal", "uniform"))
            self.conditional = _checks.boolean("conditional", conditional)
            networks = Networks({"generator": generator, "discriminator": discriminator})
            self._set_up(networks, Plan(alternation, discriminator_steps), seed)
            self.alternation, self.discriminator_steps = alternation, self._plan.k
            self._augmenter = augmentation
            # A subclass's input methods may need attributes that it has yet to set.
            if type(self) is AlternatingGAN and not (self.conditional or self._is_loading):
                checks.check_shapes(self, None, None)

    def compute_objectives(self, batch: Batch, step: Step) -> dict[str, Any]:
        """Computes both networks' losses. Override it, and call it, to add further terms.

        Args:
            batch: Always `(examples, labels, sample_weight)`. `labels` is None unless the GAN is
                conditional, and `sample_weight` is None if the data has none.
            step: The `Step` that describes this forward pass.

        Returns:
            A dict with the keys "discriminator" and "generator". Each holds the loss of each
                example, with penalties and sample weights applied.
        """
        return Objective(self, batch, step).compute()

    def sample_noise(self, stream: Stream) -> Tensor:
        """Draws the noise for a batch. Override it for another distribution.

        Args:
            stream: The source of random numbers. `stream.normal(n)` and `stream.uniform(n)` each
                return a `(batch_size, n)` tensor, standard normal or uniform from 0 to 1.

        Returns:
            A tensor of shape `(batch_size, latent_dim)`.
        """
        if self.noise == "uniform":
            return 2 * stream.uniform(self.latent_dim) - 1
        return stream.normal(self.latent_dim)

    def generator_inputs(self, noise: Tensor, labels: Nested, training: bool) -> Nested:
        """Combines noise and labels for the generator. Override it to feed them in another way.

        Args:
            noise: What `sample_noise` returned.
            labels: The labels of the batch, or None if the GAN is not conditional.
            training: False in validation, `evaluate` and `generate`.

        Returns:
            What the generator is called with. By default `noise`, or `[noise, labels]`.
        """
        return noise if labels is None else [noise, labels]

    def discriminator_inputs(self, examples: Nested, labels: Nested, training: bool) -> Nested:
        """Combines examples and labels for the discriminator. Override it to alter or augment them.

        Args:
            examples: A batch of real or of generated examples.
            labels: The labels of the batch, or None if the GAN is not conditional.
            training: False in validation and `evaluate`.

        Returns:
            What the discriminator is called with. By default `examples`, or `[examples, labels]`.
        """
        return examples if labels is None else [examples, labels]

    def compute_losses(self, real_logits: Nested, fake_logits: Nested) -> tuple[Nested, Nested]:
        """Computes the adversarial losses. Override it for a loss that needs more than logits.

        By default it applies the `loss` of `compile` to each tensor of logits. With several scales,
        each counts equally, however many logits it has.

        Args:
            real_logits: The discriminator's whole output for the real examples, including any
                entries of a dict that are not logits.
            fake_logits: Its whole output for the generated examples.

        Returns:
            The discriminator's loss and the generator's, unreduced. Each is a tensor, or a list of
                tensors whose means are averaged.
        """
        loss = self.loss
        function = getattr(losses, loss) if isinstance(loss, str) else loss
        smoothing = [self._label_smoothing] if self._label_smoothing else []
        scales = zip(*map(structures.logits, (real_logits, fake_logits)), strict=True)
        pairs = [objective.as_pair(function(real, fake, *smoothing)) for real, fake in scales]
        if len(pairs) == 1:
            return pairs[0]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def compile(  # type: ignore[override]
        self,
        generator_optimizer: Any,
        discriminator_optimizer: Any,
        loss: str | Callable[[Any, Any], tuple[Any, Any]] = "non_saturating",
        *,
        label_smoothing: float = 0.0,
        penalties: Mapping[Any, float] | None = None,
        penalty_every: int = 1,
        steps_per_execution: int | str = "auto",
        jit_compile: bool | str = "auto",
        run_eagerly: bool = False,
    ) -> None:
        """Sets the optimizers, the loss and the penalties.

        The gradient `g` of the penalties is taken with respect to all parts of an example together.
        If the discriminator returns m logits for each example, as a PatchGAN does, `g` is that of
        their mean, where TF-GAN takes their sum. So "r1" and "r2" need `m^2` times TF-GAN's weight,
        and "wgan_gp" aims at a discriminator that is m times steeper.

        To load the GAN from a file, register any loss or penalty function of your own with
        `keras.saving.register_keras_serializable()`.

        Args:
            generator_optimizer: An optimizer, its name, or a function that makes one.
            discriminator_optimizer: Likewise. It must not be the generator's optimizer object.
            loss: "non_saturating", "minimax", "least_squares", "wasserstein", "hinge" or
                "relativistic", as defined in `kerasx.gan.losses`. Or a function from the real and
                the fake logits to the discriminator's and the generator's unreduced loss.
            label_smoothing: Lowers the label of real examples to `1 - label_smoothing`. It is at
                least 0 and below 1, and only the first three losses take it.
            penalties: A dict from penalties on the discriminator to their weights. With `g` the
                gradient of its mean logit with respect to its input, "wgan_gp" is `(|g| - 1)^2`
                between real and generated examples, "r1" is `|g|^2 / 2` at real ones, and "r2" is
                the same at generated ones. A key may also be a function
                `penalty(score, real, fake, step)` that returns a value for each example, where
                `score(x)` gives the discriminator's mean logit for each example of `x`.
            penalty_every: With n, the penalties are applied on every n-th discriminator batch only,
                beginning with the first, and are multiplied by n.
            steps_per_execution: How many batches each call of the compiled function runs. With
                "auto", kerasx runs several where that is faster, and one if a callback has to
                see every batch.
            jit_compile: Whether to compile with XLA. "auto" also uses XLA on a CPU where that is
                faster, by the rules in `kerasx.Trainer.compile`.
            run_eagerly: Whether to run without tracing, so that you can look at values.

        Raises:
            ValueError: If the loss or a penalty is unknown, if the loss does not take
                `label_smoothing`, or if the networks share an optimizer or trainable weights. Also
                for adaptive augmentation with the "wasserstein" or "relativistic" loss, under which
                the sign of a logit means nothing.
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
        self._penalties = known_penalties.checked(penalties)
        self._penalty_every = _checks.integer("penalty_every", penalty_every, at_least=1)
        if (
            self._augmenter is not None
            and self._augmenter.target is not None
            and loss in _NO_BORDER
        ):
            rule = "one that takes a logit's sign for a verdict, for adaptive augmentation"
            _checks.refuse("loss", rule, loss)
        pairs = zip(_NETWORKS, (generator_optimizer, discriminator_optimizer), strict=True)
        given = {name: (f"{name}_optimizer", optimizer) for name, optimizer in pairs}
        self._compile_networks(given, steps_per_execution, jit_compile, run_eagerly)
        self.loss = loss
        # The names in the logs are known without a trial, which would delay the first step.
        with backend.scope(self):
            for evaluating, phases in ((False, self._plan.phases), (True, [None])):
                self._logbook.prepare([objective.names(self, p) for p in phases], "", evaluating)

    @property
    def generator_optimizer(self) -> keras.Optimizer:
        """The generator's optimizer, once the GAN is compiled."""
        return self.optimizer.optimizers[0]

    @property
    def discriminator_optimizer(self) -> keras.Optimizer:
        """The discriminator's optimizer, once the GAN is compiled."""
        return self.optimizer.optimizers[1]

    def call(self, inputs: Nested, training: bool = False) -> Nested:
        return models.call(self.generator, inputs, training)

    def generate(self, count: int, labels: Nested = None, seed: int | None = None) -> Nested:
        """Draws samples from the generator, in inference mode.

        Args:
            count: The number of samples, at most 10**8.
            labels: For a conditional GAN, an array with a label for each sample, or a dict or tuple
                of such arrays.
            seed: The seed of the noise. Pass one to get the same noise again. By default each call
                draws new noise, in a sequence that the GAN's own seed decides.

        Returns:
            A NumPy array with `count` rows, or a dict or list of them if the generator returns one.

        Raises:
            ValueError: If a conditional GAN does not get `count` labels, or another GAN gets any.
        """
        count = _checks.integer("count", count, at_least=1, at_most=10**8)
        seed = None if seed is None else _checks.integer("seed", seed)
        if not self.conditional and labels is not None:
            _checks.refuse("labels", "None, since the GAN is not conditional", labels)
        arrays = None if labels is None else structures.as_arrays(labels)
        if self.conditional and structures.count(arrays) != count:
            rule = f"an array of {count} labels, or a dict or tuple of such, for a conditional GAN"
            _checks.refuse("labels", rule, labels)
        parts, number = [], 0
        if seed is None:
            seed, number, self._generated = self.seed, self._generated, self._generated + 1
        for start in range(0, count, _GENERATE_AT_ONCE):
            size = min(_GENERATE_AT_ONCE, count - start)
            noise = self.sample_noise(Stream(seed, Purpose.GENERATE, number, start, size))
            some = structures.rows(arrays, slice(start, start + size))
            some = None if some is None else keras.tree.map_structure(ops.convert_to_tensor, some)
            made = self(self.generator_inputs(noise, some, False))
            parts.append(keras.tree.map_structure(_variables.to_numpy, made))
        return keras.tree.map_structure(lambda *pieces: np.concatenate(pieces), *parts)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        if self.alternation == "epochs":
            raise ValueError("alternation='epochs' needs `fit`: single batches have no epochs.")
        return super().train_on_batch(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        names = [*_NETWORKS, "latent_dim", "discriminator_steps", "alternation", "noise"]
        names += ["conditional", "seed", "name"]
        config = {name: getattr(self, name) for name in names}
        if self._augmenter is not None:
            config["augmentation"] = self._augmenter
        return keras.saving.serialize_keras_object(config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "AlternatingGAN":
        layers = {name: config[name] for name in (*_NETWORKS, "augmentation") if name in config}
        config = config | keras.saving.deserialize_keras_object(layers)
        gan: AlternatingGAN = cls.__new__(cls, **config)
        # Keras builds the networks later, and on torch a Sequential cannot be called until then.
        gan.__dict__["_is_loading"] = True
        cls.__init__(gan, **config)
        return gan

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        return self._serialized_settings(
            generator_optimizer=self.generator_optimizer,
            discriminator_optimizer=self.discriminator_optimizer,
            loss=self.loss,
            label_smoothing=self._label_smoothing,
            penalties=known_penalties.for_config(self._penalties),
            penalty_every=self._penalty_every,
        )

    def compile_from_config(self, config: dict[str, Any]) -> None:
        settings = keras.saving.deserialize_keras_object(config)
        AlternatingGAN.compile(self, **settings | {"penalties": dict(settings["penalties"])})

    def _brought_callbacks(self) -> list[keras.callbacks.Callback]:
        return [PlanKeeper(self._plan, self._logbook)]

    def _wrapped_models(self) -> list[keras.Model]:
        return [self.generator]

    def _try_out(self, data: Nested) -> None:
        real, labels, _ = self._batch(data)
        shapes = keras.tree.map_structure(lambda x: str(getattr(x, "shape", ())[1:]), real)
        if (signature := f"{shapes} {labels is None}") != self._checked:
            with backend.scope(self):
                checks.check_shapes(self, real, labels)
            self._checked = signature
        if not self._is_stock("compute_objectives"):
            super()._try_out(data)

    def _batch(self, data: Nested) -> Batch:
        parts = keras.utils.unpack_x_y_sample_weight(structures.in_plain_dicts(data))
        real, labels, weights = untargeted.restored(parts)
        if self.conditional and labels is None:
            raise ValueError(
                "A conditional GAN got no labels. Pass arrays as two arguments, `fit(x, labels)`, "
                "or pass a dataset whose batches are pairs of examples and labels."
            )
        return Batch(real, labels if self.conditional else None, weights)

    def _take_turn(self, batch: Batch, index: int, phase: Phase | None = None) -> None:
        plain = functools.partial(super()._take_turn, batch, index)
        if index or not self._penalties or self._penalty_every == 1:
            plain()
        else:
            unpenalized = Phase(self._plan.phases[0].networks, name=objective.UNPENALIZED)
            due = remainder(self._plan.discriminator_batches, self._penalty_every) == 0
            backend.branch(self, due, plain, lambda: plain(unpenalized))

    def _is_stock(self, method: str) -> bool:
        return getattr(type(self), method) is getattr(AlternatingGAN, method)
