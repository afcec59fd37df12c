"""Callbacks that validate and save an average of the weights: Polyak, EMA and SWA."""

import os
import warnings
from collections.abc import Collection, Sequence

import keras

from kerasx._util import _checks, _optimizers, _paths, _variables
from kerasx._util._config import register
from kerasx._util._types import Context, Data, Logs, State
from kerasx.backends import backend
from kerasx.backends.base import StepHook
from kerasx.callbacks import _averaged
from kerasx.loop import evaluation
from kerasx.loop.callback import Callback
from kerasx.loop.files import Files
from kerasx.loop.order import Later, Stage, is_users
from kerasx.optimizers.averaged import Averaged
from kerasx.state import batch_norm
from kerasx.step import average
from kerasx.step.steering import AfterStep

Path = str | os.PathLike[str] | None
_VALIDATED_RAW = (
    "This epoch was validated on the raw weights, but checkpoints get the average. Pass the "
    "`CallbackList` to `evaluate(callbacks=...)`, or validate in `with average.averaged_weights()`."
)

_WRITTEN = (
    "Weights such as {} were changed while the model held their average. Training and the average "
    "both go on from the new values. To change the weights of training alone, do so in "
    "`on_epoch_begin`."
)


class _Averaging(Callback):
    """Swaps the average in when an epoch's training ends, and out when the next begins."""

    _stage = Stage.WEIGHTS
    _takes_constants = True
    _TRANSIENT = (*Callback._TRANSIENT, "_average", "_files", "_marks")
    _marks: Sequence[tuple[keras.Variable, int]] = ()
    _average: average.Average
    _files: Files
    every_steps: int | None = 1

    def __init__(
        self,
        start_epoch: int,
        filepath: Path,
        save_every_epochs: int,
        log_raw: bool,
        batch_norm_data: Data,
        layer: str | keras.Layer | None,
        overwrite: bool,
    ) -> None:
        super().__init__()
        self.start_epoch = _checks.integer("start_epoch", start_epoch)
        if filepath is not None:
            filepath = _paths.template("filepath", filepath, _paths.MODEL_SUFFIXES)
        self.filepath = filepath
        self.save_every_epochs = _checks.integer("save_every_epochs", save_every_epochs, at_least=1)
        self.log_raw = _checks.boolean("log_raw", log_raw)
        if batch_norm_data is not None:
            batch_norm.check_data("batch_norm_data", batch_norm_data)
        self.batch_norm_data = batch_norm_data
        self.layer = _averaged.check_layer(layer)
        self.overwrite = _checks.boolean("overwrite", overwrite)
        self._training = self._shown = False

    def averaged_weights(self) -> Context:
        """Puts the averaged weights in the model for the length of a `with` block.

        Use it to evaluate or save the average at a time when the model holds the raw weights, as
        in a training loop of your own.

        Returns:
            A context manager. Leaving it restores the previous weights exactly.

        Raises:
            RuntimeError: If the callback has not been used in training yet.
        """
        self._shown = True
        return self._showing(True)

    def raw_weights(self) -> Context:
        """Puts the raw weights in the model for the length of a `with` block.

        These are the weights after the optimizer's latest update. They are still available after
        `fit` has returned with the average in the model.

        Returns:
            A context manager. Leaving it restores the previous weights exactly.

        Raises:
            RuntimeError: If the callback has not been used in training yet.
        """
        return self._showing(False)

    def get_state(self) -> State:
        return {
            "weights": _averaged.places(self.model, self._average.weights),
            "variables": list(self._average.variables),
            "later_variables": list(self._average.later_variables),
            "swapped": self._average.swapped,
        }

    def set_state(self, state: State) -> None:
        with backend.scope(self.model):
            if "weights" in state:  # Weights may have been frozen or unfrozen since.
                self._average.cover(list(map(self.model.weights.__getitem__, state["weights"])))
            elif "knew_weights" in state:  # Set by `untracked.fill_in`.
                absent = self.model.weights[state["knew_weights"] :]
                self._average.cover(_variables.without(self._average.weights, absent))
            self._average.reset()
            _variables.assign(self._average.variables, state["variables"])
            if "later_variables" in state:
                _variables.assign(self._average.later_variables, state["later_variables"])
            self._average.swapped = state["swapped"]
        self._rebind()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._follow_writes()
        self._marks = ()
        self._average.show(False)
        if epoch == self.start_epoch:
            self._average.clear_if_empty()
        self._average.active.assign(int(epoch >= self.start_epoch))
        self._training, self._shown = True, False

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._training and self._joined and self._joined.is_open:
            self._swap_in()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        arguments = self._run.arguments
        if self._training:
            self._swap_in()
            if (
                not self._run.root.is_fit
                and not self._average.empty
                and not self._shown
                and any(n.startswith("val_") for n in logs)
            ):
                warnings.warn(_VALIDATED_RAW, stacklevel=2)
        if self.log_raw and arguments.validates(epoch):
            with self.raw_weights():
                data = arguments.complete()["validation_data"]
                size, steps = arguments.validation_batch_size, arguments["validation_steps"]
                raw = evaluation.aside(self.model, data, size, steps)
            logs.update({f"val_raw_{name}": value for name, value in raw.items()})
        if self.filepath is not None and (epoch + 1) % self.save_every_epochs == 0:
            self._run.once_logged(_paths.fields(self.filepath), logs, self._save)
        self._run.defer(self._follow_writes, Later.CHANGE)

    def on_train_end(self, logs: Logs = None) -> None:
        self._average.show(True)  # A loop of the user's own may have no epochs.
        if self.filepath is not None and self._run.is_chief and self._lacks_last_file():
            self._save()

    def _weighting(self) -> average.Weighting:
        return average.uniform

    def _showing(self, averaged: bool) -> Context:
        if not self._bound:
            raise RuntimeError(f"{type(self).__name__} has no average until it is used in `fit`.")
        _ = self.model  # On JAX, brings the weights back from the compiled step.
        return self._average.showing(averaged)

    def _swap_in(self) -> None:
        self._training = False
        if self.every_steps is None:
            self._average.update()
        self._average.show(True)
        if self.batch_norm_data is not None and not self._average.empty:
            for part in self._parts():
                batch_norm.recompute(part, self.batch_norm_data)
        self._note_weights()

    def _note_weights(self) -> None:
        """Takes checksums of the swapped-in average, if the user's code could change it."""
        run = self._run
        others = any(map(is_users, [*run.callbacks, *run.root.callbacks])) or not run.root.is_fit
        watched = self._average.weights if others and self._average.swapped else ()
        self._marks = [(weight, _variables.checksum([weight])) for weight in watched]

    def _follow_writes(self) -> None:
        """Keeps what the user's code has put in the model, which the swap back would undo."""
        written = [weight for weight, mark in self._marks if _variables.checksum([weight]) != mark]
        if written:
            self._average.restart_from_model(written)
            self._note_weights()
        if trained := [weight.path for weight in written if weight.trainable]:
            warnings.warn(_WRITTEN.format(", ".join(trained[:3])), stacklevel=2)

    def _follow_rewind(self) -> None:
        self._average.restart_from_model()
        self._note_weights()

    def _save(self) -> None:
        if self.filepath is not None and not self._average.empty:
            path = self._run.path("filepath", self.filepath, *self._run.latest)
            self._files.save_model(self.model, path)

    def _lacks_last_file(self) -> bool:
        """Whether `filepath` is to be written once more as `fit` ends."""
        run, template = self._run, self.filepath or ""
        if not _paths.fields(template) and self._trains:
            return True
        # A name with fields stands for the weights at the end of its epoch.
        if _paths.fields(template) and (self._training or not run.latest[1]):
            return False
        path, files = run.path("filepath", template, *run.latest), self._files
        stamp = files.stamp_of(path)
        return stamp is None or not (files.is_own(path, stamp) or files.is_of_later_stage(stamp))

    def _parts(self) -> Sequence[keras.Layer]:
        return _averaged.parts(self.model, self.layer)

    def _continues(self) -> bool:
        # The average starts over if another callback replaced the weights as `fit` ended.
        return self._run.starts_from(self._final_weights[:1])

    def _can_continue(self, changed: Collection[str], epoch: int) -> bool:
        is_not_due = "start_epoch" in changed and self.start_epoch >= epoch
        return super()._can_continue(changed, epoch) and not (
            is_not_due or "every_steps" in changed
        )

    def _trained(self) -> list[keras.Variable]:
        return _averaged.weights(self._run, self.layer)

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        self._run.build()
        weights = self._trained()
        if not keep:
            _averaged.check_any(weights, self.model, self.layer)
        clocks = _averaged.clocks(self._run, weights)
        if any(
            o.use_ema or isinstance(o, Averaged) for o in _optimizers.all_optimizers(self.model)
        ):
            raise ValueError(
                "The optimizer keeps an average too (use_ema=True, or Averaged), which would "
                f"overwrite that of {type(self).__name__} when `fit` ends. Use one of the two."
            )
        if not keep:
            self._average = average.Average(weights, self._weighting(), self.every_steps or 1)
        else:  # A weight that is frozen in mid-fit is kept, so that its mean catches up with it.
            self._average.cover(_variables.unique([*self._average.weights, *weights]))
        variables = [*self._average.variables, *self._average.later_variables]
        hook = AfterStep(variables, clocks, self._average.update, last=True)
        return [] if self.every_steps is None else [hook]

    def _reset(self) -> None:
        self._average.reset()

    def _leave_out(self) -> None:
        """Stops averaging weights that are now frozen, or that follow a schedule."""
        if _variables.without(self._average.weights, trained := self._trained()):
            self._average.cover(trained)  # What was frozen before this fit keeps its value.
            self._rebind()

    def _check(self) -> None:
        name, run = type(self).__name__, self._run
        self._training, self._marks = False, ()
        self._trains = run.has_epochs_left
        self._leave_out()
        run.root.defer(self._leave_out)  # Again, once every `Anneal` has named its variable.
        if self.log_raw and not run.arguments.has_validation:
            raise ValueError(f"{name} has log_raw=True, but `fit` has no validation data.")
        if self.filepath is not None:
            _variables.check_whole(f"The `filepath` of {name}", self.model.weights)
            self._files = Files(self, "filepath", self.filepath, "average")
        if any(isinstance(other, keras.callbacks.BackupAndRestore) for other in run.callbacks):
            raise ValueError(
                f"BackupAndRestore would save the average of {name} in place of the weights being "
                "trained. Use `kerasx.callbacks.Resume`, which keeps both."
            )
        for part in () if self.batch_norm_data is None else self._parts():
            batch_norm.check_fits("batch_norm_data", part, self.batch_norm_data)
        if run.arguments["epochs"] is not None and self.start_epoch >= run.arguments["epochs"]:
            warnings.warn(
                f"{name} starts after {self.start_epoch} epochs, so this fit of "
                f"{run.arguments['epochs']} averages nothing.",
                stacklevel=2,
            )
        if any(_variables.overlap(self._average.weights, other.weights) for other in run.averages):
            raise ValueError(
                "Two callbacks average the same weights, and the model can hold only one average. "
                "Use one, or give each its own `layer`."
            )
        run.averages.append(self._average)
        self._average.active.assign(int(run.root.epoch >= self.start_epoch))
        for inventory in _variables.unique([run.inventory, run.root.inventory]):
            inventory.followers.append(self._follow_rewind)


@register
class PolyakAveraging(_Averaging):
    """Averages the weights over all training steps, with an equal share for each.

    The mean evens out the noise of stochastic gradients, and often validates better than the last
    weights. It never forgets, so begin it once the loss has stopped falling quickly. With `w_i`
    for the weights after the `i`-th step since averaging began, it is `(w_1 + ... + w_n) / n`.

    Training always uses the raw weights, which are those that the optimizer updates. The average
    is swapped into the model at the end of each epoch, so validation, checkpoints and every
    callback's `on_epoch_end` see it, and `fit` returns with it in the model. It takes the memory
    of two more copies of the weights. Frozen layers are not averaged.

    Args:
        start_epoch: How many epochs to train before averaging begins. With 0, it begins at once.
        filepath: Where to save the averaged model: a path or fsspec URL that ends in `.keras` or
            `.weights.h5`. It may hold fields such as `{epoch:03d}`, counted from 1, and
            `{val_loss:.3f}`. By default nothing is saved.
        save_every_epochs: The number of epochs between writes of `filepath`. It is also written
            when `fit` ends, but never before averaging has begun.
        log_raw: Whether to validate the raw weights too, and log the results as `val_raw_loss`
            and so on. This takes a second pass over the validation data.
        batch_norm_data: Inputs, `(x, y)` or a finite dataset from which to recompute the
            statistics of `BatchNormalization` layers at the end of each epoch. By default the
            statistics are averaged like weights.
        layer: The part of the model to average, as a layer or by name, such as `"generator"`.
            Only the steps that update it count. By default the whole model is averaged.
        overwrite: Whether `filepath` may replace the file of another run, or of an earlier `fit`
            that this one does not continue. By default `fit` refuses that before it trains.

    Raises:
        ValueError: If an argument is out of range. In `fit`, if there is nothing to average, if
            `log_raw` is set without validation data, if the optimizer or another callback
            averages the same weights, or if `keras.callbacks.BackupAndRestore` is in the list.

    Examples:
        The one weight here is 1, 2, 3 and 4 after the four epochs, of one step each.

        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile(keras.optimizers.SGD(1.0), "mae")
        >>> x = np.ones((1, 1))
        >>> average = kerasx.callbacks.PolyakAveraging(start_epoch=1)
        >>> history = model.fit(x, 9 * x, epochs=4, callbacks=[average], verbose=0)
        >>> round(model.get_weights()[0].item(), 4)  # The mean of 2, 3 and 4.
        3.0
        >>> with average.raw_weights():
        ...     print(model.get_weights()[0].item())
        4.0
    """

    def __init__(
        self,
        start_epoch: int = 0,
        filepath: Path = None,
        save_every_epochs: int = 1,
        *,
        log_raw: bool = False,
        batch_norm_data: Data = None,
        layer: str | keras.Layer | None = None,
        overwrite: bool = False,
    ) -> None:
        super().__init__(
            start_epoch, filepath, save_every_epochs, log_raw, batch_norm_data, layer, overwrite
        )


@register
class ExponentialMovingAverage(_Averaging):
    """Keeps an exponential moving average (EMA) of the weights.

    It forgets old weights, so it can run from the start of training, as is usual for generative
    models. It begins as the weights after the first averaged step. Once `n` steps have been
    averaged, the next one sets

        d = min(decay, (1 + n) / (10 + n))
        average = d * average + (1 - d) * weights

    Training always uses the raw weights, which are those that the optimizer updates. The average
    is swapped into the model at the end of each epoch, so validation, checkpoints and every
    callback's `on_epoch_end` see it, and `fit` returns with it in the model. It takes the memory
    of two more copies of the weights. Frozen layers are not averaged.

    Args:
        decay: The share of the average that each step keeps, at least 0 and below 1. The average
            spans about the last `1 / (1 - decay)` steps. With `warmup`, it spans at most about a
            tenth of the steps so far.
        start_epoch: How many epochs to train before averaging begins. With 0, it begins at once.
        warmup: Whether the decay begins low, as above, so that the untrained first weights are
            soon forgotten. By default it does. With False, `d` is always `decay`.
        filepath: Where to save the averaged model: a path or fsspec URL that ends in `.keras` or
            `.weights.h5`. It may hold fields such as `{epoch:03d}`, counted from 1, and
            `{val_loss:.3f}`. By default nothing is saved.
        save_every_epochs: The number of epochs between writes of `filepath`. It is also written
            when `fit` ends, but never before averaging has begun.
        log_raw: Whether to validate the raw weights too, and log the results as `val_raw_loss`
            and so on. This takes a second pass over the validation data.
        batch_norm_data: Inputs, `(x, y)` or a finite dataset from which to recompute the
            statistics of `BatchNormalization` layers at the end of each epoch. By default the
            statistics are averaged like weights.
        layer: The part of the model to average, as a layer or by name, such as `"generator"`.
            Only the steps that update it count. By default the whole model is averaged.
        overwrite: Whether `filepath` may replace the file of another run, or of an earlier `fit`
            that this one does not continue. By default `fit` refuses that before it trains.

    Raises:
        ValueError: If an argument is out of range. In `fit`, if there is nothing to average, if
            `log_raw` is set without validation data, if the optimizer or another callback
            averages the same weights, or if `keras.callbacks.BackupAndRestore` is in the list.

    Examples:
        The one weight here is 1, 2 and 3 after the three steps, and its average 1, 1.5 and 2.25.

        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile(keras.optimizers.SGD(1.0), "mae")
        >>> x = np.ones((1, 1))
        >>> average = kerasx.callbacks.ExponentialMovingAverage(decay=0.5, warmup=False)
        >>> history = model.fit(x, 9 * x, epochs=3, callbacks=[average], verbose=0)
        >>> round(model.get_weights()[0].item(), 4)
        2.25
    """

    def __init__(
        self,
        decay: float = 0.999,
        start_epoch: int = 0,
        *,
        warmup: bool | None = None,
        filepath: Path = None,
        save_every_epochs: int = 1,
        log_raw: bool = False,
        batch_norm_data: Data = None,
        layer: str | keras.Layer | None = None,
        overwrite: bool = False,
    ) -> None:
        super().__init__(
            start_epoch, filepath, save_every_epochs, log_raw, batch_norm_data, layer, overwrite
        )
        self.decay = _checks.number("decay", decay, at_least=0, below=1)
        self._has_default_warmup = warmup is None
        self.warmup = True if warmup is None else _checks.boolean("warmup", warmup)

    def _use_former_defaults(self) -> None:
        self.warmup &= not self._has_default_warmup

    def _weighting(self) -> average.Weighting:
        return average.exponential(self.decay, self.warmup)


@register
class StochasticWeightAveraging(_Averaging):
    """Averages samples of the weights, taken once an epoch or at a fixed interval of steps.

    This is stochastic weight averaging (SWA), from Izmailov et al. 2018, "Averaging Weights Leads
    to Wider Optima and Better Generalization". The average is the plain mean of the samples. Use
    it late in training, with a constant or a cyclical learning rate. The callback does not change
    the learning rate, so give the optimizer that schedule yourself.

    Training always uses the raw weights, which are those that the optimizer updates. The average
    is swapped into the model at the end of each epoch, so validation, checkpoints and every
    callback's `on_epoch_end` see it, and `fit` returns with it in the model. It takes the memory
    of two more copies of the weights. Frozen layers are not averaged.

    Args:
        start_epoch: How many epochs to train before averaging begins. With 0, it begins at once.
        every_steps: The number of steps between samples, counted from when averaging begins. For
            a cyclical learning rate, pass the length of a cycle, and let the samples fall where
            the rate is lowest. By default a sample is taken at the end of each epoch.
        filepath: Where to save the averaged model: a path or fsspec URL that ends in `.keras` or
            `.weights.h5`. It may hold fields such as `{epoch:03d}`, counted from 1, and
            `{val_loss:.3f}`. By default nothing is saved.
        save_every_epochs: The number of epochs between writes of `filepath`. It is also written
            when `fit` ends, but never before averaging has begun.
        log_raw: Whether to validate the raw weights too, and log the results as `val_raw_loss`
            and so on. This takes a second pass over the validation data.
        batch_norm_data: Inputs, `(x, y)` or a finite dataset from which to recompute the
            statistics of `BatchNormalization` layers at the end of each epoch. By default the
            statistics are averaged like weights.
        layer: The part of the model to average, as a layer or by name, such as `"generator"`.
            Only the steps that update it count. By default the whole model is averaged.
        overwrite: Whether `filepath` may replace the file of another run, or of an earlier `fit`
            that this one does not continue. By default `fit` refuses that before it trains.

    Raises:
        ValueError: If an argument is out of range. In `fit`, if there is nothing to average, if
            `log_raw` is set without validation data, if the optimizer or another callback
            averages the same weights, or if `keras.callbacks.BackupAndRestore` is in the list.

    Examples:
        The one weight here is 2, 4 and 6 after the three epochs, of two steps each.

        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile(keras.optimizers.SGD(1.0), "mae")
        >>> x, swa = np.ones((2, 1)), kerasx.callbacks.StochasticWeightAveraging(start_epoch=1)
        >>> history = model.fit(x, 9 * x, batch_size=1, epochs=3, callbacks=[swa], verbose=0)
        >>> round(model.get_weights()[0].item(), 4)  # The mean of 4 and 6.
        5.0
    """

    def __init__(
        self,
        start_epoch: int = 0,
        every_steps: int | None = None,
        *,
        filepath: Path = None,
        save_every_epochs: int = 1,
        log_raw: bool = False,
        batch_norm_data: Data = None,
        layer: str | keras.Layer | None = None,
        overwrite: bool = False,
    ) -> None:
        super().__init__(
            start_epoch, filepath, save_every_epochs, log_raw, batch_norm_data, layer, overwrite
        )
        self.every_steps = (
            None if every_steps is None else _checks.integer("every_steps", every_steps, at_least=1)
        )
