"""Callbacks that look at a GAN's samples. They see the averaged generator, if there is one."""

import io
import math
import os
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import keras
import numpy as np

from kerasx import _checks, _files, _paths, _variables
from kerasx._config import register
from kerasx._patching import patched
from kerasx._types import Data, Logs, Nested, State
from kerasx.fitting.callback import Callback
from kerasx.fitting.order import Stage
from kerasx.gan import scores
from kerasx.gan.model import AlternatingGAN


class _Sampling(Callback):
    """Generates from the same noise every so many epochs."""

    _stage = Stage.MEASURE
    _only_watches = True
    _logs: Sequence[str] = ()

    def __init__(self, count: int, labels: Nested, every: int, at_least: int) -> None:
        super().__init__()
        self.count = _checks.integer("count", count, at_least=at_least)
        self.labels = None if labels is None else np.asarray(labels)
        if self.labels is not None and not self.labels.shape[:1] > (0,):
            _checks.refuse("labels", "an array of labels", labels)
        self.every = _checks.integer("every", every, at_least=1)

    def _check(self) -> None:
        if not isinstance(self.model, AlternatingGAN):
            raise ValueError(
                f"{type(self).__name__} needs an AlternatingGAN. Received: {self.model}"
            )
        if self.model.conditional != (self.labels is not None):
            rule = f"given to {type(self).__name__} if, and only if, the GAN is conditional"
            _checks.refuse("labels", rule, self.labels)
        self._check_samples(self._generate(2))
        self._run.optional_logs.update(self._logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        if (epoch + 1) % self.every == 0:
            samples = self._generate(self.count)
            # A diverged generator has no score, and is the business of other callbacks.
            finite = np.isfinite(samples).all()
            values = self._look(samples, epoch) if finite else [math.nan] * len(self._logs)
            logs.update(zip(self._logs, values, strict=True))

    def _generate(self, count: int) -> np.ndarray:
        labels = None if self.labels is None else self.labels[np.arange(count) % len(self.labels)]
        return self.model.generate(count, labels).astype("float32")

    def _check_samples(self, samples: np.ndarray) -> None:
        """Raises, before training, if such samples cannot be looked at."""
        raise NotImplementedError

    def _look(self, samples: np.ndarray, epoch: int) -> Sequence[float]:
        raise NotImplementedError


def _examples(name: str, data: Nested) -> np.ndarray:
    if not hasattr(data, "shape") or len(data.shape) < 2 or len(data) < 2:
        _checks.refuse(name, "an array of at least two examples", data)
    return np.asarray(data)


def _check_shape(name: str, data: np.ndarray, samples: np.ndarray) -> None:
    if data.shape[1:] != samples.shape[1:]:
        _checks.refuse(f"{name}.shape[1:]", f"the generator's {samples.shape[1:]}", data.shape[1:])


@register
class ParzenScore(_Sampling):
    """Logs `parzen_log_likelihood` of `data` under the samples, and `parzen_standard_error`.

    Do not judge by it alone: it rewards blurred averages of the data.

    Args:
        data: Held-out examples.
        validation_data: Other examples, on which the width of the window is chosen each time.
        sigma: The width of the window, in place of `validation_data`.
        count: How many samples to fit the windows to.
        labels: For a conditional GAN. They are repeated as needed.
        every: Scores every so many epochs.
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
        every: int = 1,
    ) -> None:
        super().__init__(count, labels, every, at_least=1)
        if (sigma is None) == (validation_data is None):
            _checks.refuse("sigma", "given if, and only if, `validation_data` is not", sigma)
        self.data = _examples("data", data)
        self.sigma = None if sigma is None else _checks.number("sigma", sigma, above=0)
        self.validation_data: Data = (
            _examples("validation_data", validation_data) if sigma is None else None
        )

    def _check_samples(self, samples: np.ndarray) -> None:
        _check_shape("data", self.data, samples)
        if self.validation_data is not None:
            _check_shape("validation_data", self.validation_data, samples)

    def _look(self, samples: np.ndarray, epoch: int) -> Sequence[float]:
        sigma = self.sigma or scores.choose_parzen_sigma(samples, self.validation_data)
        return scores.parzen_log_likelihood(samples, self.data, sigma)


@register
class FrechetScore(_Sampling):
    """Logs `frechet_distance` between the features of samples and those of `data`.

    Args:
        data: Real examples.
        features: A model or function from a batch of examples to their features. By default
            the examples themselves are compared.
        count: How many samples to compare. Distances from different counts are not comparable.
        labels: For a conditional GAN. They are repeated as needed.
        every: Scores every so many epochs.
    """

    _logs = ("frechet_distance",)

    def __init__(
        self,
        data: Nested,
        features: Any = None,
        *,
        count: int = 10_000,
        labels: Nested = None,
        every: int = 1,
    ) -> None:
        super().__init__(count, labels, every, at_least=2)
        self.data = _examples("data", data)
        if features is not None and not callable(features):
            _checks.refuse("features", "a model or a function", features)
        self.features = features

    def _check_samples(self, samples: np.ndarray) -> None:
        _check_shape("data", self.data, samples)
        self._real = self._features_of(self.data)

    def _look(self, samples: np.ndarray, epoch: int) -> Sequence[float]:
        return [scores.frechet_distance(self._features_of(samples), self._real)]

    def _features_of(self, examples: np.ndarray) -> np.ndarray:
        if self.features is None:
            return examples
        parts = np.array_split(examples, math.ceil(len(examples) / 256))
        return np.concatenate([_variables.to_numpy(self.features(part)) for part in parts])


@register
class SampleGrid(_Sampling):
    """Writes a grid of samples from fixed noise, as `samples-0001.png` and so on. Needs Pillow.

    Args:
        directory: Where to write. It may hold fields such as `{epoch:03d}`.
        count: How many samples.
        shape: Height and width, and channels if not 1. By default that of the samples, or a
            square for flat ones.
        value_range: The values of black and white. By default the least and the greatest.
        tensorboard: Whether to write the grids to `directory` for TensorBoard too.
        labels: For a conditional GAN. They are repeated as needed.
        every: Writes every so many epochs.
    """

    _writer: Any = None

    def __init__(
        self,
        directory: str | os.PathLike[str],
        count: int = 64,
        *,
        shape: Sequence[int] | None = None,
        value_range: Sequence[float] | None = None,
        tensorboard: bool = False,
        labels: Nested = None,
        every: int = 1,
    ) -> None:
        super().__init__(count, labels, every, at_least=1)
        self.directory = _paths.template("directory", _paths.local("directory", directory))
        self.shape = shape and tuple(_checks.integer("shape", n, at_least=1) for n in shape)
        if value_range is not None and (
            np.shape(value_range) != (2,) or value_range[0] >= value_range[1]
        ):
            _checks.refuse("value_range", "a low and a higher number", value_range)
        self.value_range = value_range
        self.tensorboard = _checks.boolean("tensorboard", tensorboard)

    def _check_samples(self, samples: np.ndarray) -> None:
        self._picture(samples)
        if self._run.is_chief:
            _paths.check_writable("directory", os.path.join(self.directory, "samples.png"))

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        if self._run.is_chief and self.tensorboard:
            from tensorboard.summary.writer.event_file_writer import EventFileWriter

            writer = EventFileWriter(_paths.fixed_part(self.directory))
            self._run.cleanup.enter_context(closing(writer))
            self._run.cleanup.enter_context(patched(self, _writer=writer))

    def _look(self, samples: np.ndarray, epoch: int) -> Sequence[float]:
        needed, logs = _paths.fields(self.directory), self._run.latest[1]
        self._run.once_logged(needed, logs, lambda: self._write(samples, epoch, logs))
        return ()

    def _write(self, samples: np.ndarray, epoch: int, logs: State) -> None:
        directory = self._run.path("directory", self.directory, epoch, logs)
        if self._run.is_chief:
            picture, png = self._picture(samples), io.BytesIO()
            picture.save(png, "png")
            path = os.path.join(directory, f"samples-{epoch + 1:04d}.png")
            with _files.replacing(path) as partial:
                partial.write_bytes(png.getvalue())
            if self.tensorboard:
                from tensorboard.compat.proto.event_pb2 import Event

                image = {"width": picture.width, "height": picture.height}
                value = {
                    "tag": "samples",
                    "image": image | {"encoded_image_string": png.getvalue()},
                }
                self._writer.add_event(
                    Event(wall_time=time.time(), step=epoch, summary={"value": [value]})
                )
                self._writer.flush()

    def _picture(self, samples: np.ndarray) -> Any:
        size = samples[0].size
        shape = self.shape or (samples.shape[1:] if samples.ndim > 2 else (math.isqrt(size),) * 2)
        if len(shape) < 2 or math.prod(shape) != size or shape[2:] not in ((), (1,), (3,), (4,)):
            rule = f"that of an image of 1, 3 or 4 channels, for samples of {samples.shape[1:]}"
            _checks.refuse("shape", rule, self.shape)
        low, high = self.value_range or (samples.min(), samples.max())
        images = np.clip((samples - low) / ((high - low) or 1), 0, 1).reshape(
            -1, *shape[:2], *shape[2:] or (1,)
        )
        columns = math.ceil(math.sqrt(len(images)))
        images = np.pad(images, [(0, -len(images) % columns), (1, 1), (1, 1), (0, 0)])
        rows = images.reshape(-1, columns, *images.shape[1:])
        grid = np.concatenate([np.concatenate(row, axis=1) for row in rows])
        return keras.utils.array_to_img(np.round(255 * grid), "channels_last", scale=False)
