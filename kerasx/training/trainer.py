"""Any training of several networks, written once for every backend and strategy."""

import contextlib
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import keras

from kerasx._keras import functions, models
from kerasx._keras.iterators import batch_spec
from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._config import register
from kerasx._util._patching import patched, together
from kerasx._util._types import Context, Function, Nested, Tensor, Variables
from kerasx.backends import backend
from kerasx.loop.order import BringsCallbacks
from kerasx.loop.planned import Epochs, Planned
from kerasx.step.average import stepping, update_count
from kerasx.step.updates import Update, apply_updates, examples_in
from kerasx.training import arguments, objectives, trial, untargeted
from kerasx.training import optimizers as network_optimizers
from kerasx.training.group_model import GroupModel
from kerasx.training.logbook import Logbook, PlanKeeper
from kerasx.training.networks import Networks
from kerasx.training.noise import EVALUATION, Stream
from kerasx.training.plan import BasePlan, Phase, PhasePlan, phases_of
from kerasx.training.step import Step


@register
class Trainer(GroupModel, BringsCallbacks, Planned):
    """Trains several networks together, each with its own objective and its own optimizer.

    Use it where you would otherwise write a `train_step`: for conditional GANs, adversarial
    autoencoders, domain adaptation or distillation. Subclass it, and write `compute_objectives`
    with `keras.ops`. Then give `compile` the optimizers, and the plan by which the networks take
    turns. Validation, callbacks, `Resume`, saving, mixed precision, XLA and several devices need no
    more code, on any backend.

    For each network with an optimizer, the logs hold `NAME_loss`, `learning_rate_NAME`, and
    `NAME_TERM` for each named term of its objective. There is no `loss`, so give callbacks a
    `monitor`. `predict` works only if you define `call`. To load a subclass from a `.keras` file,
    register it with `keras.saving.register_keras_serializable()`.

    Details:

    - Every trainable weight must be in exactly one network.
    - `NAME_loss` includes regularizers, and is averaged over the network's updates in the epoch. It
        is missing if there were none, and `train_on_batch` then returns NaN for it.
    - `learning_rate` in the logs is that of the network whose name is first in the alphabet.
    - Weight averages and `Anneal` act once on each batch, however often the plan updates a network.
    - Write a `get_config` if Keras cannot serialize an argument of your constructor, or if you
        change one afterwards. Between saving and loading you may reorder `networks`, but not rename
        its keys.
    - Several devices give the weights of one if each term is a mean over examples. For a term that
        relates examples to each other, use `kerasx.distribute.global_batch`.

    Args:
        networks: A dict from names to networks. A name consists of letters, digits and underscores.
            A network is a model or a layer, or a list of them that share an objective and an
            optimizer.
        seed: The seed of `step.normal` and `step.uniform`. By default it is the one given to
            `keras.utils.set_random_seed`, or else 0, and is saved with the trainer.
        **kwargs: The keyword arguments of `keras.Model`, such as `name`.

    Attributes:
        networks: The networks by name, as a read-only mapping.

    Raises:
        ValueError: If `networks` is empty, has an invalid name, or holds anything but models and
            layers.

    Examples:
        A student learns to imitate a teacher, which is frozen because it has no optimizer:

        >>> class Imitation(kerasx.Trainer):
        ...     def compute_objectives(self, x, step):
        ...         guess = self.networks["student"](x, training=step.training)
        ...         return {"student": {"gap": (guess - self.networks["teacher"](x)) ** 2}}
        >>> student = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> teacher = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        >>> model = Imitation({"student": student, "teacher": teacher})
        >>> model.compile({"student": keras.optimizers.SGD(0.25)})
        >>> history = model.fit(np.ones((4, 1)), epochs=3, verbose=0)
        >>> [round(gap, 4) for gap in history.history["student_gap"]]
        [1.0, 0.25, 0.0625]
    """

    _widens_outputs = True
    _evaluating = _has_evaluated = False
    _trained_on = ""  # The shapes of a training batch, as JSON.
    _arguments: arguments.Recorded

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        trainer = super().__new__(cls, *args, **kwargs)
        vars(trainer)["_arguments"] = arguments.Recorded(cls, args, kwargs)
        return trainer

    def __init__(
        self, networks: Mapping[str, Any], *, seed: int | None = None, **kwargs: Any
    ) -> None:
        named = Networks(networks)
        # Files identify networks and optimizers by position, so the dict's order must not matter.
        listed = named.models(*sorted(named))
        first = next((model for model in listed if isinstance(model, keras.Model)), None)
        with contextlib.nullcontext() if first is None else backend.scope(first):
            super().__init__(**kwargs)
            self._listed_networks = listed  # So that Keras tracks and saves them.
            self._set_up(named, PhasePlan(), seed)

    def _set_up(self, networks: Networks, plan: BasePlan, seed: int | None) -> None:
        self._choose_seed(seed)
        self.networks = self._networks = networks
        self._plan, self._logbook = plan, Logbook(plan)
        self.built = True

    def compute_objectives(self, batch: Nested, step: Step) -> Mapping[str, Any]:
        """Override it to run the networks on a batch, and to return what each should minimize.

        It is called once for each entry of the plan that runs on the batch, and once for each batch
        of validation. It may be traced, so use `keras.ops`, and do not branch on a tensor's value.
        Write it as for one device. Each objective is differentiated with respect to its own
        network's weights only, so you need no `stop_gradient` between networks.

        Call each network that has an optimizer with `training=step.training`. Without it, kerasx
        raises an error if the network has dropout or BatchNorm, which would run as in inference.
        Assigning to a weight here is an error too: use `after_update`.

        Details:

        - Do not add `network.losses` yourself. A layer's `add_loss` or activity regularizer counts
            for the network that has the layer, once for each call. That of the trainer, or of a
            layer in no network, counts for each network that the pass updates.
        - Sample weights have one number for each example, so reduce a term to that shape before you
            multiply. Masks are not applied, except by a `keras.losses.Loss` that you call.
        - A weight on which the objective does not depend gets a gradient of zero, so momentum and
            weight decay still act on it. If that holds for all of a network's weights, training
            raises an error.

        Args:
            batch: A batch as the data holds it: `x`, `(x, y)` or `(x, y, sample_weight)`. Sample
                weights are not applied for you, and `fit` raises an error if they are never used.
                `class_weight` arrives as sample weights. With weights but no targets, `y` is None.
            step: Tells whether this is training, and which networks are being updated. It also
                draws noise, takes gradients with respect to an input, and logs values and metrics.

        Returns:
            A dict from the name of each network being updated to its objective, which is a tensor
                of any shape or a dict of named terms. Each tensor is reduced to its mean, and the
                terms are summed. The network's regularizers, and whatever its layers give to
                `add_loss`, are added for you.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `compute_objectives(self, batch, step)`."
        )

    def after_update(self, name: str, updates: Tensor) -> None:
        """Override it to set weights by a rule of your own, such as those of a target network.

        It runs after each update of a network, so not after a batch whose gradient was only
        accumulated or was skipped. It is part of the compiled step, so use `keras.ops` and
        `variable.assign`. By default it does nothing.

        Args:
            name: The name of the network that has been updated.
            updates: An integer tensor with the number of that network's updates before this one.
        """

    def after_batch(self, batches: Tensor) -> None:
        """Override it for a rule that is to run once after all the updates of a batch.

        It does not run after a batch on which no network was updated, as when gradients were only
        accumulated. It is part of the compiled step, as `after_update` is.

        Args:
            batches: An integer tensor with the number of this batch, counted from 0 over all epochs
                and all calls of `fit`.
        """

    def compile(  # type: ignore[override]
        self,
        optimizers: Mapping[str, Any],
        plan: list[Any] | None = None,
        *,
        steps_per_execution: int | str = "auto",
        jit_compile: bool | str = "auto",
        run_eagerly: bool = False,
    ) -> None:
        """Sets the optimizers, and the order in which the networks are updated.

        On TensorFlow with one CPU, `jit_compile="auto"` uses XLA where that is faster. kerasx
        decides from the traced step, so your own layers count too. It leaves XLA off if:

        - the step has a convolution, pooling, resizing, an embedding, a recurrent layer, a layer
            with `supports_jit = False`, or anything else that XLA cannot compile;
        - XLA would drop a check, from `tf.debugging` or of an index that comes from the data;
        - the step uses the stateful functions of `tf.random`, whose seeds XLA ignores;
        - the batches differ in more than their number of rows.

        Args:
            optimizers: A dict from a network's name to an optimizer, an optimizer's name, or a
                function that makes one. A network that is left out is frozen: its weights and
                BatchNorm statistics never change, though its `trainable` is left as it is.
            plan: A list of up to 64 entries that run in turn on each batch, each with a forward
                pass of its own. An entry is a network's name, a tuple of names that are updated
                from one pass, or a `kerasx.Phase`. By default each network takes one turn, in the
                order of `optimizers`.
            steps_per_execution: How many batches each call of the compiled function runs. With
                "auto", kerasx runs several where that is faster, and one if a callback has to
                see every batch.
            jit_compile: Whether to compile with XLA. "auto" is as in Keras, except as above.
            run_eagerly: Whether to run without tracing, so that you can look at values.

        Raises:
            ValueError: If a name is unknown, if the plan and `optimizers` do not name the same
                networks, or if two networks share an optimizer or trainable weights. For networks
                that are not yet built, `fit` makes the check of the weights.
        """
        if not isinstance(optimizers, Mapping) or not optimizers:
            rule = f"a dict from names of networks ({', '.join(self._networks)}) to optimizers"
            _checks.refuse("optimizers", rule, optimizers)
        for name in optimizers:
            if name not in self._networks:
                rule = f"keyed by names of networks: {', '.join(self._networks)}"
                _checks.refuse("optimizers", rule, name)
        phases = phases_of(plan, self._networks, optimizers)
        given = {name: (f"optimizers[{name!r}]", optimizers[name]) for name in sorted(optimizers)}
        self._compile_networks(given, steps_per_execution, jit_compile, run_eagerly)
        self._plan.phases = phases

    def get_optimizer(self, name: str) -> keras.Optimizer:
        """Returns the optimizer of a network.

        Args:
            name: The network's name.

        Returns:
            The optimizer. Under `mixed_float16` it is wrapped in a `LossScaleOptimizer`.

        Raises:
            ValueError: If the trainer is not compiled, or the network has no optimizer.
        """
        if not self.compiled:
            raise ValueError(f"'{self.name}' has no optimizers until it is compiled.")
        names = self.optimizer.names
        return self.optimizer.optimizers[names.index(_checks.choice("name", name, names))]

    def call(self, inputs: Nested, training: bool = False) -> Nested:
        raise NotImplementedError(
            f"{type(self).__name__} does not say which of its networks predicts. Use one of "
            f"`networks` ({', '.join(self._networks)}), or define `call`."
        )

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As `keras.Model.fit`."""
        return super().fit(**untargeted.arguments_of(keras.Model.fit, args, kwargs))

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._has_evaluated = True
        with self._in_mode(evaluating=True):
            return super().evaluate(**untargeted.arguments_of(keras.Model.evaluate, args, kwargs))

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._has_evaluated = True
        with self._in_mode(evaluating=True):
            given = untargeted.arguments_of(keras.Model.test_on_batch, args, kwargs)
            return super().test_on_batch(**given)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._has_evaluated = False
        given = untargeted.arguments_of(keras.Model.train_on_batch, args, kwargs)
        return super().train_on_batch(**given)

    @property
    def metrics_names(self) -> list[str]:
        """The names of the values that `evaluate` or a `*_on_batch` method last returned."""
        with self._in_mode(evaluating=self._has_evaluated):
            return [name for name in super().metrics_names if name != "test_batches"]

    @property
    def metrics(self) -> list[keras.Metric]:
        ours = [*self._logbook.means(self._evaluating), self._logbook.test_batches]
        others = _variables.without(super().metrics, [models.loss_tracker(self)])
        return _variables.unique([*ours, *others])

    def get_metrics_result(self) -> dict[str, Tensor]:
        return {k: v for k, v in super().get_metrics_result().items() if k != "test_batches"}

    def _in_mode(self, evaluating: bool) -> Context:
        """A context in which the logs and the metrics are those of validation, or of training."""
        return patched(self, _evaluating=evaluating)

    # Saving.

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments that the trainer was made with, serialized."""
        return self._arguments.config()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        made = arguments.made_from(cls, config)
        made._is_from_config = True
        return made

    def get_build_config(self) -> dict[str, Any] | None:
        return {"data": json.loads(self._trained_on)} if self._trained_on else None

    def build_from_config(self, config: dict[str, Any]) -> None:
        """Builds the networks that the constructor leaves unbuilt, as `fit` did."""
        if "data" in config:
            self._trained_on = json.dumps(config["data"])
            if not self._networks.are_built():
                trial.build_networks(self, keras.saving.deserialize_keras_object(config["data"]))

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        optimizers = dict(zip(self.optimizer.names, self.optimizer.optimizers, strict=True))
        return self._serialized_settings(optimizers=optimizers, plan=list(self._plan.phases))

    def compile_from_config(self, config: dict[str, Any]) -> None:
        Trainer.compile(self, **keras.saving.deserialize_keras_object(config))
        if self._trained_on:  # A layer that is still unbuilt is then one that nothing calls.
            network_optimizers.build(self)

    # Before the first step.

    def _compile_networks(self, given: network_optimizers.Given, *how: Any) -> None:
        """`how` is `steps_per_execution`, `jit_compile` and `run_eagerly`."""
        parts = network_optimizers.make(self, given)
        if are_built := self._networks.are_built():
            self._networks.check(self, parts)
        self._compile_group(parts, *how)
        self._logbook.forget()
        if are_built:
            network_optimizers.build(self)

    def _prepare(self, get_batch: Callable[[], Nested]) -> None:
        self._try_out(get_batch())
        if not self._evaluating:
            network_optimizers.build(self)
        backend.check(self, self.optimizer.optimizers)

    def _try_out(self, data: Nested) -> None:
        """Builds the networks and checks the objectives, on the symbolic batch `data`."""
        trial.prepare_logs(self, data)

    # The step.

    def _batch(self, data: Nested) -> Nested:
        """`data` as the user gave it. Keras adds None for what is absent, on some paths only."""
        if type(data) not in (tuple, list):
            return data
        parts = list(untargeted.restored(data))
        while len(parts) > 1 and parts[-1] is None:
            parts.pop()
        return tuple(parts) if len(parts) > 1 else parts[0]

    def _stream(self, purpose: int, count: Tensor, batch: Nested) -> Stream:
        return Stream(self.seed, purpose, count, backend.batch_offset(), examples_in(batch))

    def _train(self, data: Nested) -> dict[str, Tensor]:
        if not self._logbook.phases:  # `train_step` is called by a loop of the user's own.
            self._prepare(lambda: batch_spec(batch=data))
        batches = self._count_batches()
        with self._if_updated("after_batch", self.optimizer.optimizers, lambda _: (batches,)):
            self._plan.run(self, functools.partial(self._take_turn, self._batch(data)))
        return self.get_metrics_result()

    def _take_turn(self, batch: Nested, index: int, phase: Phase | None = None) -> None:
        """Trains the plan's phase at `index`, or `phase` in its place."""
        phase, logbook = phase or self._plan.phases[index], self._logbook

        def forward() -> tuple[list[Tensor], Nested]:
            stream = self._stream(*self._plan.noise_key(index), batch)
            step = Step(self, phase, stream, skipped=logbook.skipped(index))
            losses, terms, values = objectives.compute(batch, step)
            return [losses[name] for name in phase.networks], terms | values

        updates = [
            Update(
                self._networks.trainable_weights(name),
                self.get_optimizer(name),
                logbook.mean(f"{name}_loss").update_state,
                network=name,
            )
            for name in phase.networks
        ]
        hooks = [
            self._if_updated("after_update", [u.optimizer], lambda count, u=u: (u.network, count))
            for u in reversed(updates)
        ]
        with together(hooks):
            logs = apply_updates(self, updates, forward, examples_in(batch))
        logbook.add(logs, examples_in(batch))

    def _if_updated(
        self, method: str, optimizers: Sequence[keras.Optimizer], arguments: Function
    ) -> Context:
        """A context after which `method(*arguments(count))` runs, if an optimizer has updated.

        `count` is the number of the first optimizer's earlier updates.
        """
        if getattr(type(self), method) is getattr(Trainer, method) and method not in vars(self):
            return contextlib.nullcontext()
        leaves = [leaf for o in optimizers for leaf in _optimizers.leaves(o).values()]
        given = arguments(update_count(leaves[0]))

        def run() -> None:
            getattr(self, method)(*given)

        return stepping(leaves, lambda updated: backend.branch(self, updated, run, lambda: None))

    def _follow_seed(self) -> None:
        functions.forget(self)  # The seed is a constant of their traces.

    def _test(self, data: Nested) -> dict[str, Tensor]:
        with self._in_mode(evaluating=True):
            if not self._logbook.evaluation:
                self._prepare(lambda: batch_spec(batch=data))
            batch, counter = self._batch(data), self._logbook.test_batches
            stream = self._stream(EVALUATION, backend.read(counter.total), batch)
            losses, terms, values = objectives.compute(batch, Step(self, None, stream))
            logs = {f"{name}_loss": loss for name, loss in losses.items()} | terms | values
            self._logbook.add(logs, examples_in(batch))
            counter.update_state(1.0)
            return self.get_metrics_result()

    # For callbacks.

    def _brought_callbacks(self) -> list[keras.callbacks.Callback]:
        return [PlanKeeper(self._plan, self._logbook)]

    def _batches_by_optimizer(self, coming: Sequence[Epochs]) -> dict[keras.Optimizer, int]:
        return {self.get_optimizer(name): n for name, n in self._plan.shares(coming).items()}

    def _count_batches(self) -> Tensor:
        return self._plan.count()

    def _updates_once(self) -> bool:
        return sum(len(phase.networks) for phase in self._plan.phases) == len(self.optimizer.names)

    def _weights_by_optimizer(self) -> dict[keras.Optimizer, Variables]:
        return {self.get_optimizer(n): self._networks.weights(n) for n in self.optimizer.names}

    def _frozen_weights(self) -> Variables:
        trained = self._networks.weights(*self.optimizer.names)
        return _variables.without(self._networks.weights(*self._networks), trained)

    def _models_named(self, name: str) -> Sequence[keras.Layer]:
        return self._networks.models(name) if name in self._networks else ()
