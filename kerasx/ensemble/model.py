"""The ensemble trainer."""

import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
from keras.callbacks import History

from kerasx._keras import functions, models
from kerasx._keras import losses as private_losses
from kerasx._keras import optimizers as private_optimizers
from kerasx._keras.seeds import default_seed, follow_global_seed
from kerasx._util import _checks, _variables
from kerasx._util._config import register
from kerasx._util._patching import together
from kerasx._util._types import Arguments, Nested, Tensor
from kerasx.backends import backend
from kerasx.callbacks.resume import Resume
from kerasx.callbacks.time_limit import TimeLimit
from kerasx.data.arrays import is_arrays
from kerasx.ensemble import combiner_fit, joint, member_callbacks, merge, scoring
from kerasx.ensemble import members as making
from kerasx.ensemble.columns import Columns
from kerasx.ensemble.combine import Combiner
from kerasx.ensemble.feeding import Feeder
from kerasx.ensemble.folds import Folds
from kerasx.ensemble.predictor import allow_missing_weights
from kerasx.ensemble.soup import SoupMaker
from kerasx.loop.arguments import named_arguments
from kerasx.loop.order import flatten, watches_batches
from kerasx.state import learned
from kerasx.training import losses, steps, untargeted
from kerasx.training.group_model import scaled_if_needed

Way = str | Callable[[Tensor], Tensor]


@register
class Ensemble(SoupMaker):
    """Trains several models on the same task, and combines their predictions.

    An ensemble is usually more accurate than its members, and their disagreement shows where a
    prediction is uncertain. It is a `keras.Model`: `compile`, `fit`, `evaluate`, `predict`, `save`
    and `export` it as usual. Each member has its own loss and optimizer, and trains as it would
    alone. Members may differ in architecture, and may have several inputs and outputs.

    Given the same batches, `fit`, `fit_sequentially` and `fit_member` produce the same members. On
    torch, that holds only if each `Dropout` has a seed, since the members otherwise share one
    random generator.

    Once trained on a DataFrame, as inputs or targets, an ensemble refuses one with other column
    names or another order. `save` and `save_weights` keep the names. Arrays and frames with
    numbered columns are read by position, as is any data by a member, a soup or an export.

    `bagging`, `own_order` and `folds` can be combined, and work with all three methods. They need
    the training data as arrays or `kerasx.data.batches`. With `own_order` or `folds`:

    - The order of the examples depends on the epoch's number, so pass `initial_epoch` when one
        `fit` continues another.
    - Do not change the input arrays during `fit`. On TensorFlow on a CPU, it may work on a copy of
        inputs that take up to 1 GB.
    - All members take as many steps as the one with the most examples. One that runs out pads its
        last batch with examples of weight 0, and starts over if steps remain.

    Args:
        members: A list of models with the same outputs, or a function that builds one. If the
            function requires an argument, it is given the member's index, from 0.
        count: How many members to build, at most 10,000, if `members` is a function. Otherwise
            None.
        combine: How the members' outputs become one. `"mean"` averages them. `"probabilities"`
            turns logits into probabilities and averages those. `"vote"` gives each class's or
            label's share of the votes. A function or a layer, such as `Stacking()`, is called on
            the outputs, stacked along a new first axis; a layer's weights are trained at the end
            of `fit`. A dict by output name chooses for each output, and uses `"mean"` for those
            that it leaves out. A loss or metric that expects logits is given the logits of the
            combined probabilities or votes.
        member_weights: One number of at least 0 for each member: how much it counts wherever
            members are averaged, also in soups and merged layers. Only the ratios matter. By
            default all count equally. It must be None if `combine` is a function or a layer.
        merge_layers: The names of layers whose weights are averaged over the members at the end
            of training, by `merge_sub_models`. It cannot be used with `folds`, since a merged layer
            would have seen every fold.
        bagging: Whether each member trains on its own bootstrap sample of the examples. The
            sample is drawn once, and applied as one sample weight for each example.
        shared_start: Whether to copy the first member's weights and vocabularies to the others,
            as `uniform_soup` and `greedy_soup` need. The members must be built. Make them differ in
            training with `own_order`, `bagging` or dropout.
        seed: Seeds the initial weights of members built by a function, the bootstrap samples, the
            folds, and the order in which `own_order` and `folds` read arrays. With None, all of
            these follow `keras.utils.set_random_seed`. Without that too, the initial weights are
            random, and the rest uses seed 0.
        own_order: Whether each member sees the examples in its own order, new in each epoch.
            This usually makes the ensemble more accurate, since members that share their batches
            also share the noise of their last steps. A step is slower, as it reads a batch for each
            member. It cannot be used with `shuffle=False`.
        folds: Cross-validation. True splits the training data into one fold per member: member
            `i` leaves out fold `i`, and is validated on it. With a number of at least 2 that
            divides the number of members, member `i` leaves out fold `i % folds`. Any
            `validation_data` replaces the folds in validation, and `validation_split` is refused.
        head_kinds: What the outputs hold, where the loss does not show it: `"classes"` of which
            one is true, independent `"labels"`, or regression `"values"`. Give one for all
            outputs, or a dict by output name.
        **kwargs: Arguments of `keras.Model`, such as `name`.

    Attributes:
        members: The list of member models. Each can be used by itself.
        combining_layers: The list of layers in `combine`. It exists only if there are any.

    Raises:
        ValueError: If an argument is invalid, if members share trainable weights or differ in
            their outputs, if they differ in architecture under `shared_start`, or if a function
            builds members that would stay equal. That happens if the function sets a seed itself:
            use `seed`, or pass `shared_start=True` if you mean it.

    Examples:
        >>> def build():
        ...     return keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> x, y = np.eye(4, dtype="float32"), np.arange(4, dtype="float32")
        >>> ensemble = kerasx.ensemble.Ensemble(build, 3, own_order=True, seed=0)
        >>> ensemble.compile("adam", "mse")
        >>> history = ensemble.fit(x, y, verbose=0)
        >>> each = ensemble.predict_members(x, verbose=0)
        >>> each.shape  # members, examples, units
        (3, 4, 1)
        >>> np.allclose(ensemble.predict(x, verbose=0), each.mean(axis=0), atol=1e-5)
        True
    """

    _gate = None
    _draws_as_stock = True  # For the backend: a member must come out as from a `fit` of its own.

    def __init__(
        self,
        members: Sequence[keras.Model] | Callable[..., keras.Model],
        count: int | None = None,
        *,
        combine: Way | Mapping[Any, Way] = "mean",
        member_weights: Sequence[float] | None = None,
        merge_layers: Sequence[str] = (),
        bagging: bool = False,
        shared_start: bool = False,
        seed: int | None = None,
        own_order: bool = False,
        folds: bool | int = False,
        head_kinds: str | Mapping[Any, str] | None = None,
        **kwargs: Any,
    ) -> None:
        seed = None if seed is None else _checks.integer("seed", seed)
        default = default_seed()  # Before a builder can set another.
        differ_in_data = bool(bagging or own_order or folds)
        members = making.gather(members, count, seed, bool(shared_start), differ_in_data)
        with backend.scope(members[0]):
            super().__init__(**kwargs)
        self.members = members
        self._columns = Columns(members)
        self._choose_seed(seed)
        self.seed = default if seed is None else seed
        self.bagging = _checks.boolean("bagging", bagging)
        self.own_order = _checks.boolean("own_order", own_order)
        self._folds = None if folds is False else Folds(folds, len(members), self.seed)
        self.folds = self._folds.count if self._folds and folds is not True else folds
        self._combiner = Combiner(combine, head_kinds, member_weights, members)
        if self._combiner.layers:
            self.combining_layers = list(self._combiner.layers)  # So that Keras saves them.
        self.merge_layers = tuple(keras.tree.flatten(merge_layers))
        if self.merge_layers and self._folds:
            rule = "empty with `folds`, since a merged layer has seen every fold"
            _checks.refuse("merge_layers", rule, merge_layers)
        for name in self.merge_layers:
            merge.named_layers(members, name)
        if _checks.boolean("shared_start", shared_start):
            making.share_start(members)
        if hasattr(members[0], "output_names"):
            self.output_names = members[0].output_names
        # A plain object, so that Keras does not look inside for things to track or save.
        self._kept = types.SimpleNamespace(factories=None, callback=None, compiled={}, predict={})
        self._check_combining()
        self.built = all(part.built for part in (*members, *self._combiner.layers))

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool = False,
        steps_per_execution: int | str = "auto",
        jit_compile: bool | str = "auto",
    ) -> None:
        """Configures the ensemble and every member for training.

        Each member gets its own optimizer and its own copy of the metrics. So clipping and loss
        scaling act on each member separately. To continue training members that you have loaded,
        leave out `optimizer` and `loss`.

        Args:
            optimizer: An optimizer or its name, which is copied for each member; a function that
                makes a new one, and is given the member's index if it requires an argument; or a
                list with one optimizer for each member. By default a compiled member keeps its
                own, and any other gets RMSprop.
            loss: The loss that each member is trained on, in any form that `keras.Model.compile`
                takes. It is also logged for the combined output. By default a compiled member
                keeps its own.
            loss_weights: A list or dict with the factor of each output's loss.
            metrics: The metrics of the combined output and of each member. If neither this nor
                `weighted_metrics` is given, a compiled member keeps its own, and the combined
                output has none.
            weighted_metrics: Metrics that are weighted by `sample_weight` or `class_weight`.
            run_eagerly: Whether to run the steps uncompiled, for debugging.
            steps_per_execution: How many batches one call of the compiled step runs. `"auto"`
                runs many where that is faster, unless a callback acts on each batch.
            jit_compile: Whether to compile the step, as in Keras. `"auto"` also uses XLA on a
                CPU, by the rules in `kerasx.Trainer.compile`. It leaves XLA off if members draw
                random numbers other than by dropout, since XLA would change those.

        Raises:
            ValueError: If members would share an optimizer, if a list of optimizers has the wrong
                length, or if `combine` is `"probabilities"` or `"vote"` for a regression output.
        """
        self._kept.compiled = {
            "loss": loss,
            "loss_weights": loss_weights,
            "metrics": metrics,
            "weighted_metrics": weighted_metrics,
        }
        with backend.scope(self):
            parts = {
                f"member_{index}": scaled_if_needed(made, self.members[index])
                for index, made in enumerate(making.optimizers(optimizer, self.members))
            }
        self._compile_group(
            parts, steps_per_execution, jit_compile, run_eagerly, **self._kept.compiled
        )
        for member, made in zip(self.members, parts.values(), strict=True):
            making.compile_like(self, member, made)
        losses.weigh_whole_examples(self)
        self._check_combining()

    def fit(self, *args: Any, **kwargs: Any) -> History:
        """Trains all members together, in one compiled step for each batch.

        This is the fastest way to train them. Afterwards it calls `merge_sub_models`, and trains
        the layers in `combine`, if they have weights. Those learn from out-of-fold predictions
        with `folds`, and otherwise from the validation data. Training resets the calibration.

        A callback in `callbacks` acts on the whole ensemble. A function in `callbacks` is called
        for each member, with its index if it requires an argument, and returns new callbacks for
        that member alone. A member that such a callback stops no longer changes, and training
        ends when all have stopped. A member with its own callbacks has its own `history`.

        Args:
            *args: Positional arguments of `keras.Model.fit`.
            **kwargs: Keyword arguments of `keras.Model.fit`.

        Returns:
            A `History` with the loss and metrics of the combined output, and each member's loss
                as `member_0_loss` and so on, which the progress bar leaves out. With `own_order` or
                `folds`, members see different batches, so the training logs score all members' own
                outputs together. The logs do not show the training of `combine`, which comes last.

        Raises:
            ValueError: If a member overrides `train_step` or was compiled again after the
                ensemble; if two members' callbacks would write the same file; if the data does
                not suit `bagging`, `own_order` or `folds`; or if `combine` has weights to train,
                and no examples are held out.
        """
        arguments = named_arguments(keras.Model.fit, args, kwargs)
        for index, member in enumerate(self.members):
            if type(member).train_step is not keras.Model.train_step:
                raise ValueError(
                    f"{making.label(self.members, index)} has a `train_step` of its own, which "
                    "joint training cannot run. Use `fit_sequentially`."
                )
        combiner_fit.check_held_out(self, arguments)
        shared, factories = member_callbacks.split(arguments.get("callbacks"))
        kept = self._kept
        if factories != kept.factories or (factories and not arguments.get("initial_epoch")):
            made = [member_callbacks.make(factories, i) for i in range(len(self.members))]
            watched = any(watches_batches(callback, "train") for own in made for callback in own)
            cls = member_callbacks.WatchedMembers if watched else member_callbacks.Members
            kept.factories, kept.callback = factories, cls(made)
        with self._columns.training(arguments):
            history = super().fit(**self._fed(arguments) | {"callbacks": [kept.callback, *shared]})
        self.merge_sub_models()
        combiner_fit.after_training(self, arguments)
        return history

    def fit_sequentially(
        self, *args: Any, keep_optimizers: bool = True, **kwargs: Any
    ) -> list[History]:
        """Trains one member after another, each with its own `fit`.

        Use it for members that override `train_step`, or to hold less in memory at once.
        Afterwards it calls `merge_sub_models` and trains the layers in `combine`, as `fit` does.

        A callback in `callbacks` acts on each member in turn. A function in `callbacks` is called
        for each member, with its index if it requires an argument, and returns its callbacks.

        Args:
            *args: Positional arguments of `keras.Model.fit`.
            keep_optimizers: False frees each member's optimizer state once it is trained.
            **kwargs: Keyword arguments of `keras.Model.fit`.

        Returns:
            A list with each member's `History`. A `TimeLimit` in `callbacks` covers all members
                together. If it is reached, the list ends with the member that was in training,
                nothing is merged, and `combine` is not trained.

        Raises:
            ValueError: If the ensemble is not compiled; if `x` is an iterator, which can be read
                only once; if two members' callbacks would write the same file; or if the data
                does not suit `bagging`, `own_order` or `folds`.
        """
        arguments = named_arguments(keras.Model.fit, args, kwargs)
        if isinstance(arguments.get("x"), Iterator):
            _checks.refuse("x", "data that can be read once for each member", arguments["x"])
        combiner_fit.check_held_out(self, arguments)
        own = [self._callbacks_of(index, arguments) for index in range(len(self.members))]
        member_callbacks.check_own_files(own)
        histories, shared = [], member_callbacks.split(arguments.get("callbacks"))[0]
        limits = [callback for callback in shared if isinstance(callback, TimeLimit)]
        with together(limit._spanning_fits() for limit in limits):
            for index, member in enumerate(self.members):
                histories.append(self._fit_one(index, arguments | {"callbacks": own[index]}))
                if any(limit.reached for limit in limits):
                    return histories
                if not keep_optimizers:
                    with backend.scope(self):
                        self.optimizer.optimizers[index] = private_optimizers.clone(
                            member.optimizer
                        )
                    making.compile_like(self, member, self.optimizer.optimizers[index])
                    functions.set_train_function(self, None)
        self.merge_sub_models()
        combiner_fit.after_training(self, arguments)
        return histories

    def fit_member(self, index: int, *args: Any, **kwargs: Any) -> History:
        """Trains one member, on the same examples as `fit` would give it.

        Use it to train members in separate processes. It does not call `merge_sub_models` or
        train the layers in `combine`; call `fit_combiner` for that. With `folds`, give all
        processes, and the ensemble that gathers their members, the same `seed` and the same call of
        `make_folds`.

        Args:
            index: The member's index, from 0.
            *args: Positional arguments of `keras.Model.fit`.
            **kwargs: Keyword arguments of `keras.Model.fit`. A function in `callbacks` returns
                callbacks, and is given `index` if it requires an argument.

        Returns:
            The member's `History`.

        Raises:
            ValueError: If there is no such member, if the ensemble is not compiled, or if the
                data does not suit `bagging`, `own_order` or `folds`.
        """
        index = _checks.integer("index", index, at_most=len(self.members) - 1)
        arguments = named_arguments(keras.Model.fit, args, kwargs)
        are_drawn = self._folds and not (self._folds.are_given or self._folds.used)
        if are_drawn and self._has_default_seed and self.seed:
            rule = "given with `folds` and `fit_member`, so that all processes make the same folds"
            _checks.refuse("seed", rule, None)
        callbacks = self._callbacks_of(index, arguments)
        return self._fit_one(index, arguments | {"callbacks": callbacks})

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.train_on_batch`."""
        with self._columns.training(named_arguments(keras.Model.train_on_batch, args, kwargs)):
            return super().train_on_batch(*args, **kwargs)

    def merge_sub_models(self) -> None:
        """Gives each layer named in `merge_layers` its mean weights over all members.

        The mean is weighted by `member_weights`. `fit` and `fit_sequentially` call this once at
        their end, after callbacks have restored any best weights. Override it to merge more.

        Raises:
            ValueError: If the layers were adapted to different vocabularies or bins, or are
                quantized and differ; or if they hold all trainable weights, and the members do
                not seem to share a starting point.
        """
        with learned.following_weights(self):
            merge.average_layers(self.members, self.merge_layers, self._combiner.shares)
        if self.merge_layers and self.predict_function is None:
            self._kept.predict = {}

    @property
    def metrics_variables(self) -> list[keras.Variable]:
        """The variables of the ensemble's metrics and of every member's."""
        members = [variable for member in self.members for variable in member.metrics_variables]
        return _variables.unique([*super().metrics_variables, *members])

    def reset_metrics(self) -> None:
        """Resets the ensemble's metrics and every member's."""
        super().reset_metrics()
        for member in self.members:
            member.reset_metrics()

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, with the members, in serialized form."""
        names = ("merge_layers", "bagging", "seed", "name", "own_order", "folds")
        config = {name: getattr(self, name) for name in names}
        config |= {"seed": None} if self._has_default_seed else {}
        config |= {"head_kinds": self._combiner.kinds}
        config |= {"combine": self._combiner.how, "member_weights": self._combiner.weights}
        return keras.saving.serialize_keras_object(config | {"members": list(self.members)})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Ensemble":
        """Rebuilds an ensemble, without its trained weights.

        Args:
            config: The result of `get_config`.

        Returns:
            The new ensemble.
        """
        made = cls(**{k: keras.saving.deserialize_keras_object(v) for k, v in config.items()})
        made._is_from_config = made._combiner.may_guess = True
        if "folds" not in config:  # The first release saved no weights of `combine`.
            allow_missing_weights(made._combiner.layers)
        return made

    def get_compile_config(self) -> dict[str, Any]:
        """Returns the serialized arguments of `compile`, without the optimizers."""
        # Each member's config holds its optimizer.
        return self._serialized_settings(**self._kept.compiled) if self.compiled else {}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Compiles a loaded ensemble. Each member keeps the optimizer that it was loaded with.

        Args:
            config: The result of `get_compile_config`.
        """
        Ensemble.compile(self, **keras.saving.deserialize_keras_object(config))

    def _check_combining(self) -> None:
        """Checks `combine` and builds its layers, if the members have declared their outputs."""
        if all(hasattr(member, "inputs") for member in self.members):
            output = models.graph(self.members[0])[1]
            self._combiner.check(output)
            if not all(layer.built for layer in self._combiner.layers):
                with backend.scope(self):
                    models.output_spec(self._combiner, [output] * len(self.members))

    def _fed(self, arguments: Arguments, member: int | None = None) -> Arguments:
        """Prepares for training, and returns the arguments of `fit` with the members' data."""
        untargeted.refuse_weights(arguments)
        if self.bagging and arguments.get("y") is None and is_arrays(arguments.get("x")):
            _checks.refuse("y", "given for bagging, since Keras drops weights without it", None)
        follow_global_seed(arguments.get("x"))
        for callback in flatten(arguments.get("callbacks")):
            if isinstance(callback, Resume):
                callback._keep_seeds(self, arguments.get("x"))
        how = self.seed, self.bagging, self.own_order, self._folds
        fed = Feeder(len(self.members), *how).feed(arguments, member)
        for name in self.merge_layers:
            _variables.check_whole(
                "`merge_layers`", merge.named_layers(self.members, name)[0].weights
            )
        self._set_calibration(None)  # Training invalidates the calibration.
        return fed

    def _follow_seed(self) -> None:
        if self._folds:
            self._folds.follow_seed(self.seed)

    def _callbacks_of(self, index: int, arguments: Arguments) -> list[keras.callbacks.Callback]:
        seed = None if self._has_default_seed else self.seed
        return list(member_callbacks.in_turn(arguments.get("callbacks"), index, seed))

    def _fit_one(self, index: int, arguments: Arguments) -> History:
        if not self.compiled:
            raise ValueError("You must call `compile()` before training the ensemble.")
        member = self.members[index]
        scores = functools.partial(scoring.compute_metrics, member)
        asked = {"steps_per_execution": self._asked["steps_per_execution"]}
        how = self.steps_per_execution, asked, self._asks_for_xla
        with self._columns.training(arguments):
            fed = self._fed(arguments, index)
            with steps.driven(member, *how, compute_metrics=scores):
                return member.fit(**fed)

    def _prepare(self, get_batch: Callable[[], Nested]) -> None:
        for index, member in enumerate(self.members):
            if member.optimizer is not self.optimizer.optimizers[index]:
                raise ValueError(
                    f"{making.label(self.members, index)} has been compiled anew. Compile the "
                    "ensemble again."
                )
        backend.check(self, self.optimizer.optimizers)
        if all(map(models.is_ready, [self, *self.members])):
            return
        x, y, weights = joint.plain_batch(get_batch())
        with backend.scope(self):
            outputs = [models.output_spec(member, x) for member in self.members]
            making.check_outputs(self.members, outputs)
            self._combiner.check(outputs[0])
            combined = models.output_spec(self._combiner, outputs)
            for model, output in zip((*self.members, self), (*outputs, combined), strict=True):
                scoring.build(model, (x, y, weights), output)
        self.built = True

    def _train(self, data: Nested) -> dict[str, Tensor]:
        return joint.train(self, data, self._gate)

    def _test(self, data: Nested) -> dict[str, Tensor]:
        return joint.test(self, data)

    def compute_loss(
        self,
        x: Nested = None,
        y: Nested = None,
        y_pred: Tensor = None,
        sample_weight: Nested = None,
        training: bool = True,
    ) -> Tensor:
        """Computes the loss of the combined output, which is logged but not trained on.

        If the ensemble was compiled without a loss, it uses the first member's. It includes no
        regularization penalties, unless that member has its own `compute_loss` or no compiled loss.

        Args:
            x: A batch of inputs.
            y: Its targets.
            y_pred: The combined output for `x`.
            sample_weight: The weight of each example, or None.
            training: Whether the batch is a training batch.

        Returns:
            The loss, as a scalar tensor.
        """
        owner = self.members[0] if self._kept.compiled["loss"] is None else self
        loss = private_losses.compiled(owner)
        is_stock = owner is self or type(owner).compute_loss is keras.Model.compute_loss
        if loss is None or not is_stock:
            return models.compute_loss(owner, x, y, y_pred, sample_weight, training=training)
        return loss(y, y_pred, sample_weight)
