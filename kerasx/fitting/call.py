"""The call of `fit`, `evaluate` or `predict` that is in progress."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasx._keras import fit as private
from kerasx._keras.guard import changed
from kerasx._patching import patched, setting
from kerasx._types import Arguments, Data, Function, Nested
from kerasx.reading.cursor import Cursor
from kerasx.state import owners
from kerasx.state.inventory import Inventory

_current: contextvars.ContextVar["Call | None"] = contextvars.ContextVar("call", default=None)
# Marks calls that kerasx makes itself, of models that may have nothing of it in them.
is_by_kerasx = contextvars.ContextVar("is_by_kerasx", default=False)
_DEFAULTS = {n: p.default for n, p in inspect.signature(keras.Model.fit).parameters.items()}


def named_arguments(method: Function, args: Any, kwargs: Arguments) -> Arguments:
    """The arguments of a call of one of `keras.Model`'s methods, all by name."""
    names = list(inspect.signature(method).bind(None, *args, **kwargs).arguments)[1:]
    return dict(zip(names, args, strict=False)) | kwargs


def with_split_made(arguments: Arguments) -> Arguments:
    """The arguments of `fit`, with `validation_split` turned into `validation_data`."""
    if not arguments.get("validation_split") or arguments.get("validation_data") is not None:
        return arguments
    arrays = {name: arguments.get(name) for name in ("x", "y", "sample_weight")}
    size = keras.tree.flatten(arrays["x"])[0].shape[0]
    cut = int(size * (1 - arguments["validation_split"]))  # Where Keras cuts.

    def rows(part: slice) -> Arguments:
        return keras.tree.map_structure(lambda a: None if a is None else a[part], arrays)

    held_out = tuple(map(rows(slice(cut, None)).get, arrays))
    return arguments | rows(slice(cut)) | {"validation_split": 0.0, "validation_data": held_out}


def _nothing() -> None:
    pass


class Call:
    """One call's arguments and progress, which Keras tells neither its callbacks nor its data.

    Attributes:
        name: "fit", "evaluate" or "predict", or "loop" for a training loop of the user's own.
        arguments: As the user gave them.
        epoch: The epoch in progress, from 0. Before training, the one that will be first.
        begun: How many epochs had been begun before this call, by a checkpoint or `initial_epoch`.
        must_restore: Whether `Resume` has found a checkpoint, and has yet to join the run.
        callbacks: The callbacks given to `fit`, with those that they bring or hold.
        configs: Their arguments as the call began, if `Resume` keeps them.
        data: What Keras is to read in place of `x`, if `Resume` has to watch that.
        has_global_batches: False if each worker reads batches of its own from `x`.
        end_training: The `on_train_end` of its callbacks.
        is_new_run: Whether `owner` knows of no earlier fit or checkpoint.
        before_writing: Is called before a callback writes a file.
        cleanup: An exit stack that is closed when the call ends, in whichever way.
    """

    def __init__(self, name: str, model: keras.Model, arguments: Arguments) -> None:
        self.name, self.model, self.arguments = name, model, arguments
        self.epoch: int = self["initial_epoch"]
        self.begun, self.must_restore = self.epoch, False
        self.cursor: Cursor | None = None
        self.data: Data = None
        self.has_global_batches = True
        self.end_training: Callable[[], None] = _nothing
        self.before_writing: Callable[[], None] = _nothing
        self.is_new_run = False
        self._owner: owners.Owner | None = None
        self.callbacks: list[keras.callbacks.Callback] = []
        self.configs: dict[int, dict[str, str]] = {}
        self.cleanup = contextlib.ExitStack()
        self._first_build: tuple[Function, Any] | None = None

    def __getitem__(self, name: str) -> Any:
        """An argument, or the default that it has in `fit`."""
        return self.arguments.get(name, _DEFAULTS.get(name))

    def complete(self) -> Arguments:
        """All arguments of `fit`, with `validation_split` turned into `validation_data`."""
        return with_split_made(_DEFAULTS | self.arguments)

    @property
    def has_epochs_left(self) -> bool:
        return self["epochs"] is None or self.epoch < self["epochs"]

    def owner(self) -> owners.Owner:
        """Whose files this call writes."""
        if self._owner is None:
            last = owners.past_of(self.model).owner
            self.set_owner(owners.after(last, bool(self["initial_epoch"])))
            self.is_new_run = last is None
        assert self._owner is not None
        return self._owner

    def set_owner(self, owner: owners.Owner) -> None:
        self._owner = owners.past_of(self.model).owner = owner
        self.is_new_run = False

    @staticmethod
    def current() -> "Call | None":
        """The innermost call of this thread."""
        return _current.get()

    @contextlib.contextmanager
    def running(self) -> Iterator["Call"]:
        with self.cleanup:
            self.cleanup.callback(self._let_go)
            self.cleanup.callback(_current.reset, _current.set(self))
            yield self

    def _let_go(self) -> None:
        """Drops all references: TensorFlow may keep the data's view, and so this call, forever."""
        self.callbacks, self.configs, self.arguments = [], {}, {}
        self.cursor = self.data = self._first_build = None
        self.end_training = self.before_writing = _nothing

    def watch_build(self, peek: bool = False) -> None:
        """Catches the iterator of the data, which Keras shows only when it builds the model.

        Args:
            peek: Whether to read one batch, as Keras would if the model were not yet built.
        """

        def watching(build: Function) -> Function:
            def watch(*args: Any, **kwargs: Any) -> None:
                if self._first_build is None and kwargs.get("iterator") is not None:
                    self._first_build = build, kwargs["iterator"]
                    if peek:
                        next(iter(kwargs["iterator"]))
                build(*args, **kwargs)

            return watch

        methods = {name: getattr(self.model, name, None) for name in private.BUILD_METHODS}
        watched = {name: watching(method) for name, method in methods.items() if method}
        self.cleanup.enter_context(patched(self.model, **watched))

    @property
    def iterator(self) -> Any:
        if self._first_build is None:
            raise changed("build a model before it trains", "`fit` did not ask for that")
        return self._first_build[1]

    def batch(self) -> Nested:
        """A batch of the training data, as symbolic tensors."""
        return private.batch_spec(self.iterator)

    def build_again(self) -> None:
        """Builds what `fit` built at its start, for a model that has been compiled anew."""
        if self._first_build is not None:
            self._first_build[0](data_batch=self.batch())

    def validates(self, epoch: int) -> bool:
        """Whether `validation_freq` includes `epoch`."""
        every = self["validation_freq"]
        return epoch + 1 in every if isinstance(every, list) else (epoch + 1) % every == 0

    @property
    def has_validation(self) -> bool:
        return self["validation_data"] is not None or bool(self["validation_split"])

    def evaluate(
        self, model: keras.Model, data: Data, size: int | None = None, steps: int | None = None
    ) -> Arguments:
        """The logs of `model` on `data`, by default in batches like this fit's validation."""
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        size = size or self["validation_batch_size"] or self["batch_size"]
        how = {"batch_size": size, "steps": steps, "verbose": 0, "return_dict": True}
        with Inventory(model).undisturbed(), setting(is_by_kerasx, True):
            return model.evaluate(x, y, sample_weight=weights, **how)

    def attach_cursor(self) -> Cursor:
        """The cursor, which is made when a callback first needs it."""
        if self.cursor is None:
            self.cursor = Cursor(self.model, self.iterator)
            self.cleanup.callback(self.cursor.close)
        return self.cursor


class Pause(BaseException):
    """Leaves Keras's loop between two steps, with no end of the epoch. `fit` then returns."""
