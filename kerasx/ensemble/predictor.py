"""What an ensemble does with trained members: predict, stack, calibrate, and keep the results."""

import functools
import json
import types
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasx._keras import functions, models
from kerasx._util import _checks
from kerasx._util._patching import patched
from kerasx._util._types import Data, Nested, T
from kerasx.ensemble import calibrating, combiner_fit, held_out, uncertainty
from kerasx.ensemble.columns import Columns
from kerasx.ensemble.combine import Calibration, Combiner, stack
from kerasx.ensemble.feeding import inputs_of
from kerasx.ensemble.folds import Folds
from kerasx.training.group_model import GroupModel

_STORED = (
    "temperatures",
    "biases",
    "example_folds",
    "folds_checksum",
    "folds_sample",
    "earlier_rows",
    "columns",
)


class Predictor(GroupModel):
    """The methods of `Ensemble` that predict, make folds, train the combiner and calibrate."""

    members: list[keras.Model]
    _columns: Columns
    _combiner: Combiner
    _folds: Folds | None
    _kept: types.SimpleNamespace
    _apart = ""  # What `call` gives for each member in place of the combined output, if anything.

    @property
    def temperature(self) -> float | dict[str, float]:
        """The temperature from `calibrate`, or 1 before it. A dict by name for several outputs."""
        return _by_name({name: own.temperature for name, own in self._calibrations().items()})

    @property
    def logit_bias(self) -> np.ndarray | dict[str, np.ndarray]:
        """What `calibrate` adds to each logit, or 0. By name for several outputs."""
        return _by_name(
            {name: np.array(own.bias or 0.0) for name, own in self._calibrations().items()}
        )

    @property
    def example_folds(self) -> np.ndarray | None:
        """The fold of each training example, from 0, or None if no folds have been made."""
        made = self._folds.of_example if self._folds else None
        return None if made is None else made.copy()

    def call(self, inputs: Nested, training: bool = False) -> Nested:
        """Runs every member on a batch, and combines their outputs.

        Args:
            inputs: A batch of the members' inputs.
            training: Whether the members run in training mode.

        Returns:
            The combined output, in the structure of one member's, with any calibration applied.
        """
        each = [self._combiner.call_member(member, inputs, training) for member in self.members]
        outputs, exact = zip(*each, strict=True)
        if self._apart == "logits":
            outputs = tuple(map(self._combiner.as_logits, outputs, exact))
        return stack(outputs, axis=1) if self._apart else self._combiner(outputs, exact=exact)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`."""
        self._columns.check_call(keras.Model.evaluate, args, kwargs)
        return super().evaluate(*args, **kwargs)

    def predict(self, x: Data, *args: Any, **kwargs: Any) -> Nested:
        """As `keras.Model.predict`."""
        self._columns.check(x)
        return super().predict(x, *args, **kwargs)

    def predict_on_batch(self, x: Nested) -> Nested:
        """As `keras.Model.predict_on_batch`."""
        self._columns.check(x)
        return super().predict_on_batch(x)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.test_on_batch`."""
        self._columns.check_call(keras.Model.test_on_batch, args, kwargs)
        return super().test_on_batch(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Nested:
        if args and hasattr(args[0], "iloc"):  # No more than this, since steps trace it.
            self._columns.check(args[0])
        return super().__call__(*args, **kwargs)

    def predict_members(self, x: Nested, **kwargs: Any) -> Nested:
        """Predicts with every member, without combining or calibrating the outputs.

        Args:
            x: The inputs, as for `keras.Model.predict`.
            **kwargs: Other arguments of `keras.Model.predict`, such as `batch_size`.

        Returns:
            An array of shape `(members, examples, ...)`, or one for each output if there are
                several, in the structure of a member's outputs.
        """
        return self._predict_apart(x, "outputs", kwargs)

    def _predict_apart(self, x: Nested, what: str, kwargs: Mapping[str, Any]) -> Nested:
        with patched(self, _apart=what, predict_function=self._kept.predict.get(what)):
            found = self.predict(x, **kwargs)
            self._kept.predict[what] = self.predict_function
        return keras.tree.map_structure(lambda head: np.moveaxis(head, 1, 0), found)

    def predict_spread(self, x: Nested, **kwargs: Any) -> Nested:
        """Measures how far the members disagree, as the standard deviation of their outputs.

        It is the measure of uncertainty for regression. Members count by `member_weights`.

        Args:
            x: The inputs, as for `keras.Model.predict`.
            **kwargs: Other arguments of `keras.Model.predict`, such as `batch_size`.

        Returns:
            Arrays of the shape and structure of one member's predictions.
        """

        def spread(head: np.ndarray) -> np.ndarray:
            shares = np.asarray(self._combiner.shares, head.dtype)
            return np.sqrt(np.tensordot(shares, (head - np.tensordot(shares, head, 1)) ** 2, 1))

        return keras.tree.map_structure(spread, self.predict_members(x, **kwargs))

    def predict_entropy(self, x: Nested, **kwargs: Any) -> Nested:
        """Measures a classifier's total uncertainty: the entropy of the members' mean prediction.

        This is `H(mean(p_i))`, where `p_i` are member `i`'s probabilities after any calibration of
        its logits. The mean is weighted by `member_weights`; `combine` is not used.

        Args:
            x: The inputs, as for `keras.Model.predict`.
            **kwargs: Other arguments of `keras.Model.predict`, such as `batch_size`.

        Returns:
            An array in nats, with one number for each prediction of a class, or one for each
                independent label. Several outputs give one each, with None for regression outputs.

        Raises:
            ValueError: If no output holds classes or labels.
        """
        return uncertainty.entropies(self._combiner, self._predict_apart(x, "logits", kwargs))[0]

    def predict_mutual_information(self, x: Nested, **kwargs: Any) -> Nested:
        """Measures the part of a classifier's uncertainty that comes from members disagreeing.

        It tends to be high on inputs unlike the training data. The formula is
        `H(mean(p_i)) - mean(H(p_i))`, where `H` is the entropy, and `p_i` are member `i`'s
        probabilities after any calibration of its logits. Means are weighted by
        `member_weights`; `combine` is not used.

        Args:
            x: The inputs, as for `keras.Model.predict`.
            **kwargs: Other arguments of `keras.Model.predict`, such as `batch_size`.

        Returns:
            An array in nats, with one number for each prediction of a class, or one for each
                independent label. Several outputs give one each, with None for regression outputs.

        Raises:
            ValueError: If no output holds classes or labels.
        """
        return uncertainty.entropies(self._combiner, self._predict_apart(x, "logits", kwargs))[1]

    def make_folds(
        self, x: Data, *, stratify: Any = None, groups: Any = None, folds: Any = None
    ) -> np.ndarray:
        """Assigns each training example to a fold.

        Call it before training for stratified or grouped folds, or to give your own; otherwise the
        first training makes random ones. Call it again to train on other examples.

        The folds are saved with the ensemble. Later fits must have the same examples in the same
        order, and `Resume` refuses a folder that was trained on other folds.

        Args:
            x: The training inputs as arrays, or `kerasx.data.batches` of the training data.
            stratify: Each example's class, as a whole number, a name or a one-hot row. Every fold
                gets an even share of each class, as far as `groups` allows.
            groups: Each example's group, such as its patient. A group stays in one fold.
            folds: Each example's fold, if you have them already. There must be as many different
                numbers as the ensemble has folds, and the lowest becomes fold 0.

        Returns:
            An integer array with the fold of each example, from 0.

        Raises:
            ValueError: If the ensemble was made without `folds`, if there are fewer examples or
                groups than folds, or if an argument is not one label for each example. Also if
                members would now leave out examples that they have been trained on.
        """
        self._columns.check(x)
        return self._own_folds().make(inputs_of(x), stratify, groups, folds)

    def predict_out_of_fold(self, x: Data, **kwargs: Any) -> Nested:
        """Predicts each training example with the member that was never trained on it.

        Scoring the result estimates a member's error on new data. Where several members left an
        example out, their outputs are averaged by `member_weights`. Neither `combine` nor
        a calibration is applied. The `val_` logs of `fit` score those outputs without averaging
        them, so the two scores then differ.

        Args:
            x: The training inputs in their original order, as arrays or `kerasx.data.batches`.
            **kwargs: Other arguments of `keras.Model.predict`, such as `batch_size`.

        Returns:
            Arrays of the shape and structure of one member's predictions, in the order of `x`.

        Raises:
            ValueError: If the ensemble has no folds, or they were made of other examples.
        """
        self._columns.check(x)
        folds, x = self._own_folds(), inputs_of(x)
        return held_out.out_of_fold(folds, self.members, self._combiner.shares, x, kwargs)

    def fit_combiner(
        self,
        x: Data,
        y: Nested = None,
        sample_weight: Nested = None,
        *,
        class_weight: Mapping[int, float] | None = None,
        batch_size: int = 32,
        steps: int | None = None,
        iterations: int = 200,
    ) -> float:
        """Trains the layers in `combine`, such as `Stacking`, on the members' predictions.

        `fit` and `fit_sequentially` call it at their end. Call it yourself after `fit_member`, or
        to use other data. It minimizes the compiled loss plus the layers' regularizers by L-BFGS,
        with all predictions in memory. The members do not change, and any calibration is reset.

        With `folds`:

        - Training examples are recognized by their inputs, in any number and order. An input that
            occurs in several folds is recognized only if you pass all examples in their original
            order. The same goes for `calibrate`.
        - Consecutive members form sets, with one member for each fold. Within a set, the member
            that left an example out predicts it for all. So the combiner weighs the sets against
            each other, and your own layer should start with equal weights within a set. With
            `folds=True` there is one set, and `Stacking` learns only a scale and a bias.

        A `Stacking` starts from the mean each time, and any other layer from its present weights.
        One with `trainable=False` is not changed. A `NonNeg` constraint is a bound of the search.
        Any other constraint is applied to each point that the search tries, so it may stop short of
        the best weights. So may any layer but a `Stacking` without bounds, if the members'
        predictions are hundreds of times as large as the differences between them.

        Args:
            x: Held-out inputs as arrays, or a dataset of batches with their targets. With
                `folds` it may hold training examples, which are then predicted out of fold.
            y: The targets, if `x` is arrays.
            sample_weight: The weight of each example, if `x` is arrays.
            class_weight: A dict from class index to the weight of that class's examples.
            batch_size: How many examples of arrays or `kerasx.data.batches` to predict at once.
            steps: How many batches to read. By default all. Out-of-fold prediction ignores it.
            iterations: The maximum number of L-BFGS iterations for each layer.

        Returns:
            The final loss on this data.

        Raises:
            ValueError: If `combine` has no trainable weights, if there is no compiled loss, if
                the data has no examples or targets, or if the initial loss is not finite.
        """
        iterations = _checks.integer("iterations", iterations, at_least=1)
        if not self._combiner.layers:
            _checks.refuse("combine", "a layer, such as `Stacking()`", self._combiner.how)
        chunks = held_out.predictions(self, (x, y, sample_weight), batch_size, steps)
        if class_weight:
            chunks = [chunk.weighted_by_class(class_weight) for chunk in chunks]
        with patched(self._combiner, calibrations=None):
            loss = combiner_fit.minimize(self, chunks, iterations)
        self._set_calibration(None)
        return loss

    def calibrate(
        self,
        x: Data,
        y: Nested = None,
        sample_weight: Nested = None,
        *,
        batch_size: int = 32,
        steps: int | None = None,
    ) -> float | dict[str, float]:
        """Makes the predicted probabilities match how often each class or label is true.

        It finds the `temperature` and the `logit_bias` at which `logits / temperature + logit_bias`
        has the lowest log loss, and applies them from then on. The bias corrects a shifted base
        rate, as after `class_weight` or resampling, and may change predicted classes. Training the
        members or the combiner resets both, so calibrate last. `save`, `save_weights` and `export`
        keep them, but `get_weights` does not.

        Details:

        - Each output has its own temperature, and a bias for each class or label. For one unit,
            this is Platt scaling.
        - So that it does not fit noise, the bias stays 0 unless it lowers the summed loss by more
            than its number of parameters.
        - The data cannot tell how rare a class is that it lacks. So that class's bias stays 0, and
            the others' sum to 0. The bias of a label that is always on or always off stays 0 too.
        - If all `n` predictions are right, each counts as wrong with the chance `1 / (n + 2)`.
        - Masked positions and the loss's `ignore_class` are left out.
        - float32 rounds a confident sigmoid or softmax to 0 or 1. kerasx reads the logits behind it
            if it is a member's last layer and `combine` is one of the names. Otherwise it raises an
            error if over 1% of the predictions are rounded to the wrong class. Have the members
            return logits then.

        Args:
            x: Held-out inputs as arrays, or a dataset of batches with their targets. With
                `folds` it may hold training examples, which are then predicted out of fold. Fewer
                members make those predictions, so the temperature tends to be too high.
            y: The targets, if `x` is arrays.
            sample_weight: The weight of each example, if `x` is arrays.
            batch_size: How many examples of arrays or `kerasx.data.batches` to predict at once.
            steps: How many batches to read. By default all. Out-of-fold prediction ignores it.

        Returns:
            The new `temperature`, as a float, or a dict by name if there are several outputs.
                Regression outputs keep a temperature of 1.

        Raises:
            ValueError: If no output holds classes or labels, if the targets are missing or do not
                match the outputs, if an output's targets are all the same, or if the predictions
                are not finite.
        """
        chunks = held_out.predictions(self, (x, y, sample_weight), batch_size, steps)
        found = calibrating.calibrations(self._combiner, chunks)
        names = [head.name for head in self._combiner.heads(chunks[0].outputs[0])]
        self._set_calibration(dict(zip(names, found, strict=True)))
        return self.temperature

    def save_own_variables(self, store: Any) -> None:
        """Writes the calibration, the folds and the column names. Keras calls it when saving.

        Args:
            store: The dict-like part of the file that belongs to the ensemble.
        """
        # These are not weights, so that files and `Resume` folders without them still load.
        super().save_own_variables(store)
        if found := self._combiner.calibrations:
            store["temperatures"] = _as_bytes(
                {name: own.temperature for name, own in found.items()}
            )
            store["biases"] = _as_bytes({name: own.bias for name, own in found.items()})
        if self._columns.names:
            store["columns"] = _as_bytes(self._columns.names)
        if self._folds and self._folds.of_example is not None:
            store["example_folds"] = self._folds.of_example
            store["folds_checksum"] = np.array([self._folds.checksum], "int64")
            store["folds_sample"] = self._folds.sample
            store["earlier_rows"] = self._folds.earlier

    def load_own_variables(self, store: Any) -> None:
        """Reads what `save_own_variables` wrote, if the file has it. Keras calls it when loading.

        Args:
            store: The dict-like part of the file that belongs to the ensemble.
        """
        found = {key: store[key] for key in list(store.keys())}
        own = {key: np.array(found.pop(key)) for key in _STORED if key in found}
        super().load_own_variables(found)
        temperatures: dict[str, float]
        biases: dict[str, list[float]]
        temperatures, biases = (
            json.loads(own[k].tobytes()) if k in own else {} for k in _STORED[:2]
        )
        found = {
            name: Calibration(t, tuple(biases.get(name, ()))) for name, t in temperatures.items()
        }
        self._set_calibration(found or None)
        self._columns.names = json.loads(own["columns"].tobytes()) if "columns" in own else {}
        if self._folds and "example_folds" in own:
            self._folds.of_example = own["example_folds"]
            self._folds.checksum = int(own["folds_checksum"][0])
            self._folds.sample, self._folds.used = own.get("folds_sample", np.zeros(0)), True
            self._folds.earlier = own.get("earlier_rows", self._folds.earlier)

    def _wrapped_models(self) -> Sequence[keras.Model]:
        return self.members

    def _own_folds(self) -> Folds:
        if self._folds is None:
            _checks.refuse("folds", "True or a number in the ensemble's constructor", False)
        return self._folds

    def _calibrations(self) -> dict[str, Calibration]:
        return self._combiner.calibrations or {"": Calibration()}

    def _set_calibration(self, by_name: dict[str, Calibration] | None) -> None:
        if by_name or self._combiner.calibrations:
            self._combiner.calibrations = by_name
            # A calibration is a constant of the traced steps.
            functions.forget(self)
            self._kept.predict = {}


def _by_name(found: dict[str, T]) -> T | dict[str, T]:
    return found if len(found) > 1 else next(iter(found.values()))


def _as_bytes(value: object) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), "uint8")


def allow_missing_weights(layers: Sequence[keras.Layer]) -> None:
    """Leaves `layers` their first weights, with a warning, if a file holds none for them."""

    def load(layer: keras.Layer, store: Any) -> None:
        if len(store.keys()):
            type(layer).load_own_variables(layer, store)
        else:
            warnings.warn(
                f"This file holds no weights of `combine`'s layer '{layer.name}', since the kerasx "
                "that wrote it did not save them. Train them with `fit_combiner`.",
                stacklevel=2,
            )

    for layer in (part for whole in layers for part in models.all_layers(whole)):
        if models.own_weights(layer):
            vars(layer)["load_own_variables"] = functools.partial(load, layer)
