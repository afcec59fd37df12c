"""Augmentation through which the generator gets its gradient."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Nested, Tensor
from kerasx.backends import backend
from kerasx.step.updates import examples_in
from kerasx.training.step import Step

_ADAPT_EVERY = 4
_SHIFT, _CUT = 0.125, 0.5


def _color(x: Tensor, u: Tensor) -> Tensor:
    brightness, saturation, contrast = (
        ops.cast(u[:, i, None, None, None], x.dtype) for i in range(3)
    )
    x = x + (brightness - 0.5)
    gray = ops.mean(x, -1, keepdims=True)
    x = (x - gray) * (2 * saturation) + gray
    mean = ops.mean(x, (1, 2, 3), keepdims=True)
    return (x - mean) * (contrast + 0.5) + mean


def _translation(x: Tensor, u: Tensor) -> Tensor:
    def moved(axis: int) -> Tensor:
        """For each example, the matrix that shifts along an axis. Any backend can take its second
        derivative, which is not so for a gather."""
        places, reach = _places(x, axis), ops.floor(_size(x, axis) * _SHIFT + 0.5)
        sources = places + ops.floor(u[:, axis - 1, None] * (2 * reach + 1)) - reach
        return ops.cast(ops.equal(sources[:, :, None], places), x.dtype)

    x = ops.einsum("bih,bhwc->biwc", moved(1), x)
    return ops.einsum("bjw,biwc->bijc", moved(2), x)


def _cutout(x: Tensor, u: Tensor) -> Tensor:
    def inside(axis: int) -> Tensor:
        places, side = _places(x, axis), ops.floor(_size(x, axis) * _CUT + 0.5)
        centre = ops.floor(u[:, axis - 1, None] * (_size(x, axis) + 1 - side % 2))
        first = centre - ops.floor(side / 2)
        return ops.cast((places >= first) & (places < first + side), x.dtype)

    return x * (1 - inside(1)[:, :, None, None] * inside(2)[:, None, :, None])


def _size(x: Tensor, axis: int) -> Tensor:
    return ops.cast(ops.convert_to_tensor(ops.shape(x)[axis]), "float32")


def _places(x: Tensor, axis: int) -> Tensor:
    return ops.cast(ops.arange(ops.shape(x)[axis]), "float32")


_CHANGES = {"color": _color, "translation": _translation, "cutout": _cutout}


@register
class DiffAugment(keras.Layer):
    """Augments real and generated images, so that a discriminator cannot memorize a small data set.

    The transformations are differentiable, so the generator gets its gradient through them and does
    not learn to imitate them. They are those of Zhao et al. 2020, "Differentiable Augmentation for
    Data-Efficient GAN Training". With `target`, their probability follows the rule of Karras et al.
    2020, "Training Generative Adversarial Networks with Limited Data". The larger set of
    transformations in Karras et al. is not included.

    Give it to `AlternatingGAN` as `augmentation`. In a `Trainer` of your own, keep it as an
    attribute, and call `augment(images, step=step)`. With `target`, call `adapt_probability` too.
    It does nothing in validation.

    Images have four axes, in the order of Keras's `image_data_format`. In a dict or list, all
    images of an example get the same transformation, and tensors of another rank are left alone.
    Integer images, such as maps of classes, are shifted and cut out, but keep their colour.

    Args:
        policy: A list of transformations, applied in the order given. "color" adds -0.5 to 0.5 to
            the brightness, and multiplies saturation by 0 to 2 and contrast by 0.5 to 1.5.
            "translation" shifts by up to an eighth of each side, and fills with zeros. "cutout"
            zeroes a rectangle of half the height and width. These suit pixels from -1 to 1.
        probability: The chance that an example gets each transformation. By default it is 1. With
            `target` it is only the initial value, and is 0 by default.
        target: A number between -1 and 1 that makes the probability adaptive. Every four
            discriminator batches, the probability rises if the mean sign of the real examples'
            logits is above `target`, and falls if it is below. It is logged as
            `augment_probability`. The paper uses 0.6.
        adapt_examples: The number of real examples over which the adaptive probability can move
            from 0 to 1.
        **kwargs: The keyword arguments of `keras.Layer`, such as `name`.

    Raises:
        ValueError: If `policy` is empty or has an unknown name, or if the layer is called on inputs
            of which none has four axes.

    Examples:
        This discriminator is sure of every real image, so the probability rises by 4 * 2 / 80 in
        each epoch of four batches:

        >>> from keras import layers
        >>> generator = keras.Sequential([layers.Dense(16), layers.Reshape((4, 4, 1))])
        >>> verdict = layers.Dense(1, kernel_initializer="zeros", bias_initializer="ones")
        >>> discriminator = keras.Sequential([layers.Flatten(), verdict])
        >>> augment = kerasx.gan.DiffAugment(["cutout"], target=0.6, adapt_examples=80)
        >>> gan = kerasx.gan.AlternatingGAN(generator, discriminator, 2, augmentation=augment)
        >>> gan.compile("sgd", "sgd")
        >>> history = gan.fit(np.zeros((8, 4, 4, 1)), batch_size=2, epochs=3, verbose=0)
        >>> [round(p, 2) for p in history.history["augment_probability"]]
        [0.0, 0.1, 0.2]
    """

    def __init__(
        self,
        policy: Sequence[str] = ("color", "translation", "cutout"),
        probability: float | None = None,
        *,
        target: float | None = None,
        adapt_examples: int = 500_000,
        **kwargs: Any,
    ) -> None:
        # Frozen, so that weight averages leave its probability alone.
        super().__init__(**{"trainable": False, "autocast": False} | kwargs)
        if not isinstance(policy, list | tuple) or not policy:
            _checks.refuse("policy", f"a list of some of {', '.join(map(repr, _CHANGES))}", policy)
        self.policy = tuple(_checks.choice("policy", name, _CHANGES) for name in policy)
        self.target = (
            None if target is None else _checks.number("target", target, above=-1, below=1)
        )
        probability = float(target is None) if probability is None else probability
        self.probability = _checks.number("probability", probability, at_least=0, at_most=1)
        self.adapt_examples = _checks.integer("adapt_examples", adapt_examples, at_least=1)
        if target is not None:
            self._now = self._add("probability", self.probability)
            self._sums = self._add("sums", [0.0] * 3)  # Of signs, examples and batches.
        self.built = True

    def call(self, images: Nested, step: Step) -> Nested:
        """Augments a batch in training, and returns it unchanged in validation.

        Args:
            images: A batch of images, or a dict or list that holds at least one.
            step: The `step` of `compute_objectives`. Pass it by keyword.

        Returns:
            The images, with the shapes and the nesting that they came in.
        """
        self._check(images)
        if not step.training:
            return images
        for name in self.policy:
            numbers = ops.cast(step.uniform(4), "float32")
            chance = self.probability if self.target is None else self._now.value
            chosen = numbers[:, 3, None, None, None] < chance
            leaves = [
                _changed(x, _CHANGES[name], numbers, chosen) if len(x.shape) == 4 else x
                for x in keras.tree.flatten(images)
            ]
            images = keras.tree.pack_sequence_as(images, leaves)
        return images

    def adapt_probability(self, real_logits: Nested, step: Step) -> None:
        """Adjusts the probability by the rule of `target`, and logs `augment_probability`.

        `AlternatingGAN` calls it for you. In a `Trainer` of your own, call it in the pass that
        updates the discriminator. It does nothing without a `target`, or in validation.

        Args:
            real_logits: The discriminator's logits for the real examples, positive for those that
                it takes to be real. It may be a dict or list of tensors.
            step: The `step` of `compute_objectives`.
        """
        if self.target is None or not step.training:
            return
        now, size = backend.read(self._now), ops.cast(examples_in(real_logits), "float32")
        step.log(self._logs()[0], now)
        leaves = [ops.cast(ops.sign(x), "float32") for x in keras.tree.flatten(real_logits)]
        signs = sum(ops.nan_to_num(ops.mean(x)) for x in leaves) / len(leaves)
        whole = backend.summed(ops.stop_gradient(ops.stack([signs * size, size])))
        sums = self._sums.value + ops.concatenate([whole, ops.ones(1, "float32")])
        due = sums[2] >= _ADAPT_EVERY
        change = ops.sign(sums[0] - self.target * sums[1]) * sums[1] / self.adapt_examples
        self._now.assign(ops.where(due, ops.clip(now + change, 0, 1), now))
        self._sums.assign(ops.where(due, 0.0, sums))

    def compute_output_spec(self, images: Nested, step: Step | None = None) -> Nested:
        self._check(images)
        return keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), images)

    def get_config(self) -> dict[str, Any]:
        names = ("probability", "target", "adapt_examples")
        own = {name: getattr(self, name) for name in names} | {"policy": list(self.policy)}
        return super().get_config() | own

    def _logs(self) -> list[str]:
        return [] if self.target is None else ["augment_probability"]

    def _add(self, name: str, value: Any) -> keras.Variable:
        shape = (len(value),) if isinstance(value, list) else ()
        initializer = keras.initializers.Constant(value)
        return self.add_weight(
            shape, initializer, "float32", trainable=False, autocast=False, name=name
        )

    def _check(self, images: Nested) -> None:
        leaves = keras.tree.flatten(images)
        if not any(len(x.shape) == 4 for x in leaves):
            rule = "that of a batch of images with channels, for DiffAugment"
            _checks.refuse("images.shape", rule, tuple(leaves[0].shape))


def _changed(x: Tensor, change: Any, numbers: Tensor, chosen: Tensor) -> Tensor:
    is_first = keras.config.image_data_format() == "channels_first"
    if not keras.backend.is_float_dtype(x.dtype):  # A map of classes has no colour.
        moved = x if change is _color else _changed(ops.cast(x, "float32"), change, numbers, chosen)
        return ops.cast(moved, x.dtype)
    last = ops.moveaxis(x, 1, -1) if is_first else x
    last = ops.where(chosen, change(last, numbers), last)
    return ops.moveaxis(last, -1, 1) if is_first else last
