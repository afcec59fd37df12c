"""Callbacks that multiply the learning rate by a function of the step or the epoch."""

import functools
import math

import keras
from keras import ops

from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Logs, Tensor
from kerasx.loop.callback import Callback, OptimizerChoice, check_optimizer_choice
from kerasx.loop.lengths import CLOCKS, batch_count
from kerasx.schedules._steps import as_step
from kerasx.step.rates import RateTerm


class _Decay(Callback):
    """A factor on the learning rate. It is not stored in the optimizer, so it never compounds."""

    min_lr, clock = 0.0, "steps"

    def __init__(self, optimizer: OptimizerChoice, clock: str = "steps") -> None:
        super().__init__()
        self.clock = _checks.choice("clock", clock, CLOCKS)
        self.optimizer = check_optimizer_choice(optimizer)

    def _factor(self, time: Tensor) -> Tensor:
        raise NotImplementedError

    def rate_factor(self, step: Tensor) -> Tensor:
        return self._factor(step)

    def _rate_terms(self) -> list[RateTerm]:
        model = self._run.model

        def scale(optimizer: keras.Optimizer, rate: Tensor, step: Tensor) -> Tensor:
            by_batches = self.clock == "batches"
            return self._scale(rate, as_step(batch_count(model, optimizer)) if by_batches else step)

        optimizers = self._run.optimizers(self.optimizer).values()
        return [RateTerm(o, functools.partial(scale, o), self.min_lr) for o in optimizers]


class _ByEpoch(_Decay):
    """A factor that is computed when an epoch begins, and read from a variable in the step."""

    def create_variables(self) -> None:
        self._now = self.add_variable(1.0)

    def rate_factor(self, step: Tensor) -> Tensor:
        return self._now.value

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._now.assign(self._factor(epoch + 1))


def _on_line(time: Tensor, start: int, end: int, last: float) -> Tensor:
    """The factor that falls from 1 before `start` to `last` at `end`."""
    # Counted down from the end, so that a small `last` is reached exactly.
    left = ops.clip(ops.cast(end - time, "float32") / (end - start + 1), 0.0, 1.0)
    return left + (1 - left) * last


@register
class AnnealedLearningRate(_Decay):
    """Holds the learning rate for some steps, and then decays it in proportion to `1 / t`.

    At step `t`, counted from 0, the learning rate is multiplied by `min(1, anneal_start / t)`.
    This is the classic decay for plain SGD, and needs no known length of the run.

    The factor applies on top of the optimizer's own learning rate or schedule, and of other
    callbacks' factors. It is not stored in the optimizer, so it does not compound from one `fit`
    to the next. The epoch's logs hold the result as `learning_rate`.

    Args:
        anneal_start: The last step at the full learning rate, at least 1. The learning rate has
            halved at twice this step.
        optimizer: For a model with several optimizers, the one to act on, as the object or by
            name, such as `"generator"`. By default the callback acts on all of them.
        clock: What `t` counts. `"steps"` counts each optimizer's own updates. `"batches"` counts
            batches, accumulated ones too, and so is the same for all networks of a trainer,
            however often each is updated.

    Raises:
        ValueError: If an argument is out of range, or in `fit` if the model has no such
            `optimizer`.

    Examples:
        Each epoch here is one step.

        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.1), "mse")
        >>> x = np.ones((1, 1))
        >>> decay = kerasx.callbacks.AnnealedLearningRate(anneal_start=2)
        >>> history = model.fit(x, x, epochs=5, callbacks=[decay], verbose=0)
        >>> [round(rate, 4) for rate in history.history["learning_rate"]]
        [0.1, 0.1, 0.1, 0.0667, 0.05]
    """

    def __init__(
        self, anneal_start: int, *, optimizer: OptimizerChoice = None, clock: str = "steps"
    ) -> None:
        super().__init__(optimizer, clock)
        self.anneal_start = _checks.integer("anneal_start", anneal_start, at_least=1)

    def _factor(self, time: Tensor) -> Tensor:
        return self.anneal_start / ops.maximum(ops.cast(time, "float32"), float(self.anneal_start))


@register
class ExponentialDecay(_Decay):
    """Divides the learning rate by a constant at every step.

    At step `t`, counted from 0, the learning rate is multiplied by `decay_factor ** -t`. Note
    that `decay_factor` is a divisor above 1, unlike the `decay_rate` of Keras's schedule of the
    same name.

    The factor applies on top of the optimizer's own learning rate or schedule, and of other
    callbacks' factors. It is not stored in the optimizer, so it does not compound from one `fit`
    to the next. The epoch's logs hold the result as `learning_rate`.

    Args:
        decay_factor: What the learning rate is divided by at each step, at least 1. To halve it
            every `n` steps, pass `2 ** (1 / n)`.
        min_lr: A lower bound on the learning rate. It never lifts the learning rate above what
            the optimizer alone would use, so it leaves a warm-up as it is.
        optimizer: For a model with several optimizers, the one to act on, as the object or by
            name, such as `"generator"`. By default the callback acts on all of them.
        clock: What `t` counts. `"steps"` counts each optimizer's own updates. `"batches"` counts
            batches, accumulated ones too, and so is the same for all networks of a trainer,
            however often each is updated.

    Raises:
        ValueError: If an argument is out of range, or in `fit` if the model has no such
            `optimizer`.

    Examples:
        Each epoch here is one step.

        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.1), "mse")
        >>> x = np.ones((1, 1))
        >>> decay = kerasx.callbacks.ExponentialDecay(2.0, min_lr=0.02)
        >>> history = model.fit(x, x, epochs=5, callbacks=[decay], verbose=0)
        >>> [round(rate, 4) for rate in history.history["learning_rate"]]
        [0.1, 0.05, 0.025, 0.02, 0.02]
    """

    def __init__(
        self,
        decay_factor: float,
        min_lr: float = 0.0,
        *,
        optimizer: OptimizerChoice = None,
        clock: str = "steps",
    ) -> None:
        super().__init__(optimizer, clock)
        self.decay_factor = _checks.number("decay_factor", decay_factor, at_least=1)
        self.min_lr = _checks.number("min_lr", min_lr, at_least=0)

    def _factor(self, time: Tensor) -> Tensor:
        # float32 cannot hold a factor this near 1, but holds its logarithm well.
        return ops.exp(ops.cast(time, "float32") * -math.log(self.decay_factor))


@register
class LinearDecay(_Decay):
    """Decays the learning rate linearly between two steps, and then holds it.

    At step `t`, counted from 0, the learning rate is multiplied by

        1 + (decay_factor - 1) * clip((t - start_step + 1) / (end_step - start_step + 1), 0, 1)

    The factor applies on top of the optimizer's own learning rate or schedule, and of other
    callbacks' factors. It is not stored in the optimizer, so it does not compound from one `fit`
    to the next. The epoch's logs hold the result as `learning_rate`.

    Args:
        start_step: The first step with a lower learning rate, counted from 0.
        end_step: The step at which the factor reaches `decay_factor`, at least `start_step`.
        decay_factor: The final factor. With 0.01, the learning rate ends at a hundredth.
        optimizer: For a model with several optimizers, the one to act on, as the object or by
            name, such as `"generator"`. By default the callback acts on all of them.
        clock: What `t` counts. `"steps"` counts each optimizer's own updates. `"batches"` counts
            batches, accumulated ones too, and so is the same for all networks of a trainer,
            however often each is updated.

    Raises:
        ValueError: If an argument is out of range, or in `fit` if the model has no such
            `optimizer`.

    Examples:
        Each epoch here is one step.

        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.1), "mse")
        >>> x = np.ones((1, 1))
        >>> decay = kerasx.callbacks.LinearDecay(start_step=2, end_step=4, decay_factor=0.1)
        >>> history = model.fit(x, x, epochs=6, callbacks=[decay], verbose=0)
        >>> [round(rate, 4) for rate in history.history["learning_rate"]]
        [0.1, 0.1, 0.07, 0.04, 0.01, 0.01]
    """

    def __init__(
        self,
        start_step: int,
        end_step: int,
        decay_factor: float,
        *,
        optimizer: OptimizerChoice = None,
        clock: str = "steps",
    ) -> None:
        super().__init__(optimizer, clock)
        self.start_step = _checks.integer("start_step", start_step)
        self.end_step = _checks.integer("end_step", end_step, at_least=self.start_step)
        self.decay_factor = _checks.number("decay_factor", decay_factor, at_least=0)

    def _factor(self, time: Tensor) -> Tensor:
        return _on_line(time, self.start_step, self.end_step, self.decay_factor)


@register
class LinearDecayOverEpoch(_ByEpoch):
    """Decays the learning rate linearly between two epochs, and then holds it.

    Throughout epoch `e`, counted from 1, the learning rate is multiplied by

        1 + (decay_factor - 1) * clip((e - start_epoch + 1) / (end_epoch - start_epoch + 1), 0, 1)

    The factor applies on top of the optimizer's own learning rate or schedule, and of other
    callbacks' factors. It is not stored in the optimizer, so it does not compound from one `fit`
    to the next. The epoch's logs hold the result as `learning_rate`.

    Args:
        start_epoch: The first epoch with a lower learning rate, counted from 1.
        end_epoch: The epoch in which the factor reaches `decay_factor`, at least `start_epoch`.
        decay_factor: The final factor. With 0.01, the learning rate ends at a hundredth.
        optimizer: For a model with several optimizers, the one to act on, as the object or by
            name, such as `"generator"`. By default the callback acts on all of them.

    Raises:
        ValueError: If an argument is out of range, or in `fit` if the model has no such
            `optimizer`.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.1), "mse")
        >>> x = np.ones((1, 1))
        >>> decay = kerasx.callbacks.LinearDecayOverEpoch(2, 4, decay_factor=0.1)
        >>> history = model.fit(x, x, epochs=5, callbacks=[decay], verbose=0)
        >>> [round(rate, 4) for rate in history.history["learning_rate"]]
        [0.1, 0.07, 0.04, 0.01, 0.01]
    """

    def __init__(
        self,
        start_epoch: int,
        end_epoch: int,
        decay_factor: float,
        *,
        optimizer: OptimizerChoice = None,
    ) -> None:
        super().__init__(optimizer)
        self.start_epoch = _checks.integer("start_epoch", start_epoch)
        self.end_epoch = _checks.integer("end_epoch", end_epoch, at_least=self.start_epoch)
        self.decay_factor = _checks.number("decay_factor", decay_factor, at_least=0)

    def _factor(self, time: Tensor) -> Tensor:
        return _on_line(time, self.start_epoch, self.end_epoch, self.decay_factor)


@register
class OneOverEpoch(_ByEpoch):
    """Holds the learning rate for some epochs, and then decays it like `1 / epoch`.

    Throughout epoch `e`, counted from 1, the learning rate is multiplied by
    `half_life / (max(e - start_epoch, 0) + half_life)`.

    The factor applies on top of the optimizer's own learning rate or schedule, and of other
    callbacks' factors. It is not stored in the optimizer, so it does not compound from one `fit`
    to the next. The epoch's logs hold the result as `learning_rate`.

    Args:
        start_epoch: The last epoch at the full learning rate, counted from 1.
        half_life: How many epochs after `start_epoch` the learning rate has halved. By default
            `start_epoch + 1`.
        min_lr: A lower bound on the learning rate. It never lifts the learning rate above what
            the optimizer alone would use, so it leaves a warm-up as it is.
        optimizer: For a model with several optimizers, the one to act on, as the object or by
            name, such as `"generator"`. By default the callback acts on all of them.

    Raises:
        ValueError: If an argument is out of range, or in `fit` if the model has no such
            `optimizer`.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.1), "mse")
        >>> x = np.ones((1, 1))
        >>> decay = kerasx.callbacks.OneOverEpoch(start_epoch=2, half_life=1)
        >>> history = model.fit(x, x, epochs=5, callbacks=[decay], verbose=0)
        >>> [round(rate, 4) for rate in history.history["learning_rate"]]
        [0.1, 0.1, 0.05, 0.0333, 0.025]
    """

    def __init__(
        self,
        start_epoch: int,
        half_life: float | None = None,
        min_lr: float = 1e-6,
        *,
        optimizer: OptimizerChoice = None,
    ) -> None:
        super().__init__(optimizer)
        self.start_epoch = _checks.integer("start_epoch", start_epoch)
        half_life = self.start_epoch + 1 if half_life is None else half_life
        self.half_life = _checks.number("half_life", half_life, above=0)
        self.min_lr = _checks.number("min_lr", min_lr, at_least=0)

    def _factor(self, time: Tensor) -> Tensor:
        return self.half_life / (max(time - self.start_epoch, 0) + self.half_life)
