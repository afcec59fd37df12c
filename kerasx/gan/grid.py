"""Pictures of a GAN's samples."""

import io
import math
import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import keras
import numpy as np

from kerasx._util import _checks, _paths
from kerasx._util._config import register
from kerasx._util._types import Logs, Nested, State
from kerasx.gan.sampling import Sampling
from kerasx.loop.files import Files
from kerasx.loop.order import Later
from kerasx.runs.board import Events


@register
class SampleGrid(Sampling):
    """A callback that saves a grid of a GAN's samples as an image, to watch them improve.

    It writes `samples-0001.png` after the first epoch, `samples-0002.png` after the second, and so
    on. The samples come from the same noise each time. If a callback averages the generator's
    weights, they come from the average. Nothing is written if any sample is not finite. With
    several workers, only the chief writes. It needs Pillow.

    Args:
        directory: The folder to write to: a path or an fsspec URL. It may hold fields such as
            `{epoch:03d}`.
        count: The number of samples in the grid, at most 10**7.
        shape: `(height, width)` or `(height, width, channels)` of one image, with 1, 3 or 4
            channels. By default it is the shape of a sample, or a square if samples are flat.
        value_range: The two values that are drawn as black and as white. By default they are the
            least and the greatest value in each grid.
        tensorboard: Whether to also write the grids to `directory` as TensorBoard events. This
            needs the package `tensorboard`.
        labels: For a conditional GAN, the labels to generate from: an array, or a dict or tuple of
            arrays. They are repeated or truncated to `count`.
        every_epochs: The interval in epochs. With 2, it runs after the second epoch, the fourth and
            so on.
        output: The key or index of the images, if the generator returns a dict or a list.
        overwrite: Whether it may replace the grids of another run, or of an earlier `fit` that
            this one does not continue. By default `fit` refuses that before it trains.

    Raises:
        ValueError: At the start of `fit`, if the model is no `AlternatingGAN`, if `shape` or
            `output` does not fit its samples, or if `labels` is missing for a conditional GAN or
            given for another.

    Examples:
        >>> import os
        >>> networks = [keras.Sequential([keras.layers.Dense(units)]) for units in (16, 1)]
        >>> gan = kerasx.gan.AlternatingGAN(*networks, latent_dim=3)
        >>> gan.compile("sgd", "sgd")
        >>> grid = kerasx.gan.SampleGrid("samples", count=9, every_epochs=2)
        >>> history = gan.fit(np.ones((8, 16)), epochs=4, callbacks=[grid], verbose=0)
        >>> sorted(os.listdir("samples"))
        ['samples-0002.png', 'samples-0004.png']
    """

    _TRANSIENT = (*Sampling._TRANSIENT, "_files")
    _files: Files
    _writer: Any = None
    output: str | int | None = None

    def __init__(
        self,
        directory: str | os.PathLike[str],
        count: int = 64,
        *,
        shape: Sequence[int] | None = None,
        value_range: Sequence[float] | None = None,
        tensorboard: bool = False,
        labels: Nested = None,
        every_epochs: int = 1,
        output: str | int | None = None,
        overwrite: bool = False,
    ) -> None:
        super().__init__(count, labels, every_epochs, at_least=1)
        self.directory = _paths.template("directory", directory)
        self.shape = shape and tuple(_checks.integer("shape", n, at_least=1) for n in shape)
        if value_range is not None and (
            np.shape(value_range) != (2,) or value_range[0] >= value_range[1]
        ):
            _checks.refuse("value_range", "a low and a higher number", value_range)
        self.value_range = value_range
        self.tensorboard = _checks.boolean("tensorboard", tensorboard)
        if not isinstance(output, str | int | None):
            _checks.refuse("output", "None, a key or an index", output)
        self.output = output
        self.overwrite = _checks.boolean("overwrite", overwrite)

    def _generate(self, count: int) -> np.ndarray:
        samples = super()._generate(count)
        paths = [path for path, _ in keras.tree.flatten_with_path(samples)]
        options = [path[0] if path else None for path in paths if len(path) < 2]
        _checks.choice("output", self.output, options)
        return samples if self.output is None else samples[self.output]

    def _check_samples(self, samples: np.ndarray) -> None:
        self._picture(samples)
        self._files = Files(self, "directory", self._template(), "samples")

    def _template(self) -> str:
        return _paths.join(self.directory, "samples-{epoch:04d}.png")

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        if self._run.is_chief and self.tensorboard:
            self._run.defer(self._open_events, Later.SAVE)  # When nothing can be refused any more.

    def _open_events(self) -> None:
        writer = Events("directory", _paths.fixed_part(self.directory))
        self._writer = self._run.cleanup.enter_context(closing(writer))
        self._run.cleanup.callback(delattr, self, "_writer")

    def _look(self, samples: np.ndarray, epoch: int) -> Sequence[float]:
        needed, logs = _paths.fields(self.directory), self._run.latest[1]
        self._run.once_logged(needed, logs, lambda: self._write(samples, epoch, logs))
        return ()

    def _write(self, samples: np.ndarray, epoch: int, logs: State) -> None:
        path = self._run.path("directory", self._template(), epoch, logs)
        if self._run.is_chief:
            picture, png = self._picture(samples), io.BytesIO()
            picture.save(png, "png")
            self._files.write(path, lambda partial: partial.write_bytes(png.getvalue()))
            if self.tensorboard:
                image = {"width": picture.width, "height": picture.height}
                image["encoded_image_string"] = png.getvalue()
                self._writer.write(epoch, [{"tag": "samples", "image": image}])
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
