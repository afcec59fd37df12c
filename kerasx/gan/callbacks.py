"""Callbacks that score a GAN's samples."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasx._util import _checks, _variables
from kerasx._util._config import register
from kerasx._util._types import Data, Nested
from kerasx.gan import scores, structures
from kerasx.gan.sampling import Sampling


def _examples(name: str, data: Nested) -> Nested:
    parts = keras.tree.flatten(data)
    are_arrays = all(len(getattr(part, "shape", ())) >= 2 for part in parts)
    if not are_arrays or (structures.count(data) or 0) < 2:
        _checks.refuse(name, "an array of at least two examples, or a dict or list of such", data)
    return keras.tree.map_structure(_variables.as_array, data)


def _check_shape(name: str, data: Nested, samples: Nested) -> None:
    if not structures.agree(data, samples):
        rule = f"the generator's {structures.shapes(samples)}"
        _checks.refuse(f"{name}.shape[1:]", rule, structures.shapes(data))


def _side_by_side(examples: Nested) -> np.ndarray:
    parts = [part.reshape(len(part), -1) for part in keras.tree.flatten(examples)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


@register
class ParzenScore(Sampling):
    """A callback that logs the Parzen window log-likelihood of real data under a GAN's samples.

    It puts a Gaussian window around each sample, and logs the mean log-density of `data` in nats as
    `parzen_log_likelihood`, with its `parzen_standard_error`. Higher is better. This is the score
    of Goodfellow et al. 2014, and the function `parzen_log_likelihood` has the formula. Do not
    judge by it alone: it rewards blurred averages of the data.

    The samples come from the same noise each time. If a callback averages the generator's weights,
    they come from the average. If any sample is not finite, the score is NaN.

    Args:
        data: At least two held-out examples, shaped like the generator's output: an array, or a
            dict or list of arrays.
        validation_data: Other real examples, on which the width of the window is chosen anew each
            time. Give either this or `sigma`.
        sigma: A fixed width: the window's standard deviation, in the units of the data.
        count: The number of samples to generate, at most 10**7.
        labels: For a conditional GAN, the labels to generate from: an array, or a dict or tuple of
            arrays. They are repeated or truncated to `count`.
        every_epochs: The interval in epochs. With 2, it runs after the second epoch, the fourth and
            so on.

    Raises:
        ValueError: If both or neither of `validation_data` and `sigma` are given. At the start of
            `fit`, if the model is no `AlternatingGAN`, if the data is not shaped like its samples,
            or if `labels` is missing for a conditional GAN or given for another.

    Examples:
        This generator always gives the origin, where the log-density is `-log(2 * pi)`:

        >>> generator = keras.Sequential([keras.layers.Dense(2, kernel_initializer="zeros")])
        >>> gan = kerasx.gan.AlternatingGAN(generator, keras.Sequential([keras.layers.Dense(1)]), 3)
        >>> gan.compile(keras.optimizers.SGD(0.0), "sgd")
        >>> data = np.zeros((8, 2))
        >>> score = kerasx.gan.ParzenScore(data, sigma=1.0, count=8)
        >>> logs = gan.fit(data, callbacks=[score], verbose=0).history
        >>> round(logs["parzen_log_likelihood"][0], 2)
        -1.84
    """

    _logs = ("parzen_log_likelihood", "parzen_standard_error")

    def __init__(
        self,
        data: Nested,
        validation_data: Data = None,
        *,
        sigma: float | None = None,
        count: int = 10_000,
        labels: Nested = None,
        every_epochs: int = 1,
    ) -> None:
        super().__init__(count, labels, every_epochs, at_least=1)
        if (sigma is None) == (validation_data is None):
            _checks.refuse("sigma", "given if, and only if, `validation_data` is not", sigma)
        self.data = _examples("data", data)
        self.sigma = None if sigma is None else _checks.number("sigma", sigma, above=0)
        self.validation_data: Data = (
            _examples("validation_data", validation_data) if sigma is None else None
        )

    def _check_samples(self, samples: Nested) -> None:
        _check_shape("data", self.data, samples)
        if self.validation_data is not None:
            _check_shape("validation_data", self.validation_data, samples)

    def _look(self, samples: Nested, epoch: int) -> Sequence[float]:
        samples = _side_by_side(samples)
        sigma = self.sigma or scores.choose_parzen_sigma(
            samples, _side_by_side(self.validation_data)
        )
        return scores.parzen_log_likelihood(samples, _side_by_side(self.data), sigma)


class _FeatureScore(Sampling):
    """Compares the features of samples with those of real examples."""

    def __init__(
        self,
        data: Nested,
        features: Any = None,
        *,
        count: int = 10_000,
        labels: Nested = None,
        every_epochs: int = 1,
    ) -> None:
        super().__init__(count, labels, every_epochs, at_least=2)
        self.data = _examples("data", data)
        if features is not None and not callable(features):
            _checks.refuse("features", "a model or a function", features)
        self.features = features

    def _check_samples(self, samples: Nested) -> None:
        _check_shape("data", self.data, samples)
        self._real = self._features_of(
            keras.tree.pack_sequence_as(samples, keras.tree.flatten(self.data))
        )

    def _features_of(self, examples: Nested) -> np.ndarray:
        if self.features is None:
            return _side_by_side(examples)
        count = len(keras.tree.flatten(examples)[0])
        batches = np.array_split(np.arange(count), math.ceil(count / 256))
        found = (self.features(structures.rows(examples, rows)) for rows in batches)
        return np.concatenate(list(map(_variables.to_numpy, found)))


@register
class FrechetScore(_FeatureScore):
    """A callback that logs the Fréchet distance between a GAN's samples and real data.

    It fits a Gaussian to the features of each set, and logs the distance between the two as
    `frechet_distance`. Lower is better. With an Inception network as `features`, this is the method
    of FID (Heusel et al. 2017). The function `frechet_distance` has the formula.

    The samples come from the same noise each time. If a callback averages the generator's weights,
    they come from the average. If any sample is not finite, the score is NaN.

    Args:
        data: At least two real examples, shaped like the generator's output: an array, or a dict or
            list of arrays.
        features: A model or function that maps a batch of examples to an array of features. It gets
            up to 256 examples at a time. With None, the flattened examples themselves are compared.
        count: The number of samples to generate, 2 to 10**7. Distances from different counts are
            not comparable.
        labels: For a conditional GAN, the labels to generate from: an array, or a dict or tuple of
            arrays. They are repeated or truncated to `count`.
        every_epochs: The interval in epochs. With 2, it runs after the second epoch, the fourth and
            so on.

    Raises:
        ValueError: At the start of `fit`, if the model is no `AlternatingGAN`, if `data` is not
            shaped like its samples, or if `labels` is missing for a conditional GAN or given for
            another.

    Examples:
        This generator always gives the origin, at a squared distance of 25 from the data:

        >>> generator = keras.Sequential([keras.layers.Dense(2, kernel_initializer="zeros")])
        >>> gan = kerasx.gan.AlternatingGAN(generator, keras.Sequential([keras.layers.Dense(1)]), 3)
        >>> gan.compile(keras.optimizers.SGD(0.0), "sgd")
        >>> data = np.array([[3.0, 4.0]] * 8)
        >>> score = kerasx.gan.FrechetScore(data, count=8)
        >>> logs = gan.fit(data, callbacks=[score], verbose=0).history
        >>> round(logs["frechet_distance"][0], 2)
        25.0
    """

    _logs = ("frechet_distance",)

    def _look(self, samples: Nested, epoch: int) -> Sequence[float]:
        return [scores.frechet_distance(self._features_of(samples), self._real)]


@register
class KernelScore(_FeatureScore):
    """A callback that logs the kernel distance (KID) between a GAN's samples and real data.

    It logs `kernel_distance`, the squared maximum mean discrepancy between the features of the two
    sets (Binkowski et al. 2018). Lower is better. Prefer it to `FrechetScore` for small sets: its
    expected value does not depend on the number of examples. The function `kernel_distance` has the
    formula.

    The samples come from the same noise each time. If a callback averages the generator's weights,
    they come from the average. If any sample is not finite, the score is NaN.

    Args:
        data: At least two real examples, shaped like the generator's output: an array, or a dict or
            list of arrays.
        features: A model or function that maps a batch of examples to an array of features. It gets
            up to 256 examples at a time. With None, the flattened examples themselves are compared.
        count: The number of samples to generate, 2 to 10**7. The time grows with its square.
        labels: For a conditional GAN, the labels to generate from: an array, or a dict or tuple of
            arrays. They are repeated or truncated to `count`.
        every_epochs: The interval in epochs. With 2, it runs after the second epoch, the fourth and
            so on.

    Raises:
        ValueError: At the start of `fit`, if the model is no `AlternatingGAN`, if `data` is not
            shaped like its samples, or if `labels` is missing for a conditional GAN or given for
            another.

    Examples:
        This generator always gives the origin, and all of the data is at (1, 1):

        >>> generator = keras.Sequential([keras.layers.Dense(2, kernel_initializer="zeros")])
        >>> gan = kerasx.gan.AlternatingGAN(generator, keras.Sequential([keras.layers.Dense(1)]), 3)
        >>> gan.compile(keras.optimizers.SGD(0.0), "sgd")
        >>> data = np.ones((8, 2))
        >>> score = kerasx.gan.KernelScore(data, count=8)
        >>> logs = gan.fit(data, callbacks=[score], verbose=0).history
        >>> round(logs["kernel_distance"][0], 2)
        7.0
    """

    _logs = ("kernel_distance",)

    def _look(self, samples: Nested, epoch: int) -> Sequence[float]:
        return [scores.kernel_distance(self._features_of(samples), self._real)]


@register
class PrecisionRecallScore(_FeatureScore):
    """A callback that logs how real a GAN's samples look, and how much of the data they cover.

    `sample_precision` is the share of the samples that lie near real examples, and `sample_recall`
    is the share of the real examples that lie near samples (Kynkaanniemi et al. 2019). Both run
    from 0 to 1, and higher is better. Use it to tell poor samples from too little variety, which a
    single distance does not.

    The samples come from the same noise each time. If a callback averages the generator's weights,
    they come from the average. If any sample is not finite, both scores are NaN.

    Args:
        data: More than `k` real examples, shaped like the generator's output: an array, or a dict
            or list of arrays.
        features: A model or function that maps a batch of examples to an array of features. It gets
            up to 256 examples at a time. With None, the flattened examples themselves are compared.
        count: The number of samples to generate, more than `k` and at most 10**7. Scores from
            different counts are not comparable.
        k: A point is near an example if it is no further from it than the example's k-th nearest
            neighbour in its own set is.
        labels: For a conditional GAN, the labels to generate from: an array, or a dict or tuple of
            arrays. They are repeated or truncated to `count`.
        every_epochs: The interval in epochs. With 2, it runs after the second epoch, the fourth and
            so on.

    Raises:
        ValueError: At the start of `fit`, if the model is no `AlternatingGAN`, if `data` is not
            shaped like its samples, or if `labels` is missing for a conditional GAN or given for
            another.

    Examples:
        This generator has collapsed onto the origin, which is one of the four real examples:

        >>> generator = keras.Sequential([keras.layers.Dense(2, kernel_initializer="zeros")])
        >>> gan = kerasx.gan.AlternatingGAN(generator, keras.Sequential([keras.layers.Dense(1)]), 3)
        >>> gan.compile(keras.optimizers.SGD(0.0), "sgd")
        >>> data = np.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
        >>> score = kerasx.gan.PrecisionRecallScore(data, count=8, k=1)
        >>> logs = gan.fit(data, callbacks=[score], verbose=0).history
        >>> logs["sample_precision"], logs["sample_recall"]
        ([1.0], [0.25])
    """

    _logs = ("sample_precision", "sample_recall")

    def __init__(
        self,
        data: Nested,
        features: Any = None,
        *,
        count: int = 10_000,
        k: int = 3,
        labels: Nested = None,
        every_epochs: int = 1,
    ) -> None:
        super().__init__(data, features, count=count, labels=labels, every_epochs=every_epochs)
        most = min(self.count, len(keras.tree.flatten(self.data)[0])) - 1
        self.k = _checks.integer("k", k, at_least=1, at_most=most)

    def _look(self, samples: Nested, epoch: int) -> Sequence[float]:
        return scores.precision_recall(self._features_of(samples), self._real, self.k)
