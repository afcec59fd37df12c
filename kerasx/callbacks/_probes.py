"""Notes where NaN and infinity appear while a step runs eagerly, and can take them out."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasx._keras import models
from kerasx._keras import optimizers as private
from kerasx._util import _optimizers, _variables
from kerasx._util._patching import patched, wrapped
from kerasx._util._types import Function, Nested, Tensor, Variables
from kerasx.backends import backend
from kerasx.callbacks._named_layers import named_layers
from kerasx.callbacks._trace import Key, Kind, Path, Site, Trace, bad_rows, bad_values
from kerasx.step.rates import coming_rate


@dataclasses.dataclass
class _Call:
    """A call in progress. It is tainted once it has met a value that is not finite."""

    path: Path
    is_graph: bool
    is_tainted: bool = False


class _Replica:
    """How far one replica has come. Each has a thread of its own."""

    def __init__(self, rows: Sequence[int], step: _Call) -> None:
        self.rows, self.calls = rows, [step]
        self.numbers, self.clock = itertools.count(), itertools.count()
        self.latest_fresh: Key | None = None
        self.makers: dict[int, tuple[Tensor, Path]] = {}
        self.is_applying = False


class Probes:
    """Watches one step. Bad gradients and updates are taken out, to spare a trainer's later phases.

    Args:
        model: The model.
        rows: For each local replica, the positions of its rows in the batch.
        is_tainted: Whether the batch holds NaN or infinity.
        cleaned: The sites whose values are to be made finite.
        cleaned_after: From this time on, all outputs are to be made finite and moderate.
        backward: Whether to follow the gradient between the layers.
    """

    def __init__(
        self,
        model: keras.Model,
        rows: Sequence[Sequence[int]],
        is_tainted: bool,
        cleaned: Collection[Key] = (),
        cleaned_after: float = np.inf,
        backward: bool = False,
    ) -> None:
        self.trace, self._model = Trace(), model
        self._cleaned, self._cleaned_after, self._backward = cleaned, cleaned_after, backward
        self._replicas = [_Replica(own, _Call((), False, is_tainted)) for own in rows]
        self._layers = {id(layer): i for i, layer in enumerate(named_layers(model))}
        self._weights = {id(x): i for i, w in enumerate(model.weights) for x in (w, w.value)}

    @property
    def _here(self) -> _Replica:
        return self._replicas[backend.replays.replica()]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        layers = named_layers(self._model)
        operations = [o for x in layers if isinstance(x, models.Functional) for o in x.operations]
        with contextlib.ExitStack() as stack:
            for operation in _variables.unique([*layers, *operations]):
                name = "quantized_call" if getattr(operation, "quantization_mode", None) else "call"
                around = functools.partial(self._call, operation)
                stack.enter_context(wrapped(operation, **{name: around}))
                # Rematerialization would hide the values, or compute them twice.
                stack.enter_context(patched(operation, rematerialized_call=_as_it_is))
            for layer in models.all_layers(self._model):
                around = functools.partial(self._add_loss, layer)
                stack.enter_context(wrapped(layer, add_loss=around))
            for optimizer in _optimizers.applied(self._model):
                apply = functools.partial(self._apply, optimizer)
                stateless = functools.partial(self._stateless_apply, optimizer)
                stack.enter_context(wrapped(optimizer, apply=apply, stateless_apply=stateless))
            self._watch_losses(stack)
            yield

    # The forward pass.

    def _call(self, layer: keras.Operation, call: Function, /, *args: Any, **kwargs: Any) -> Nested:
        here = self._here
        outer, number = here.calls[-1], next(here.numbers)
        is_graph = isinstance(layer, models.Functional | keras.Sequential)
        own = _Call((*outer.path, layer.name), is_graph)
        # Between the layers of a graph there is no code, but for the cast of a layer's inputs.
        has_code = not outer.is_graph and layer is not self._model
        around = (outer.path or (self._model.name,)) if has_code else own.path
        given, own.is_tainted = self._look(
            (args, kwargs), (Kind.INPUT, number), own.path, around, outer, has_code
        )
        own.is_tainted |= outer.is_tainted and any(map(_is_hidden, keras.tree.flatten(given)))
        source: list[Key | None] = [None]  # Known only when the call has ended.
        args, kwargs = self._follow(
            given, (Kind.INPUT_GRADIENT, number), own.path, own.path, source
        )
        here.calls.append(own)
        try:
            outputs = call(*args, **kwargs)
        finally:
            here.calls.pop()
        outputs, is_bad = self._look(outputs, (Kind.OUTPUT, number), own.path, own.path, own, True)
        outer.is_tainted |= is_bad
        source[0] = here.latest_fresh if is_bad or own.is_tainted else None
        if id(layer) in self._layers:
            self.trace.called.setdefault(self._layers[id(layer)], (next(here.clock), source[0]))
        inside = around if has_code and outer.path else None
        return self._follow(outputs, (Kind.OUTPUT_GRADIENT, number), own.path, inside, source)

    def _look(
        self, values: Nested, key: Key, path: Path, maker: Path, call: _Call, has_code: bool
    ) -> tuple[Nested, bool]:
        """Returns the values to go on with, and whether any of those is not finite."""
        here = self._here
        site = self._site(here, _seen(values), key, path, maker)
        if site.values and (has_code or not call.is_tainted):
            site.is_fresh = not call.is_tainted
            here.latest_fresh = key if site.is_fresh else here.latest_fresh
            self.trace.add(site)
        if key in self._cleaned or site.time >= self._cleaned_after:
            clean = functools.partial(_cleaned, moderate=site.time >= self._cleaned_after)
            return keras.tree.map_structure(clean, values), False
        call.is_tainted |= bool(site.values)
        return values, bool(site.values)

    def _site(
        self, here: _Replica, arrays: Sequence[np.ndarray], key: Key, path: Path, maker: Path
    ) -> Site:
        site = Site(key, next(here.clock), path, maker, set(), set())
        for array in arrays if here.rows else ():  # A replica without rows has no effect.
            site.values |= bad_values(array)
            if array.ndim and len(array) == len(here.rows):
                site.rows |= {here.rows[row] for row in bad_rows(array)}
        return site

    def _note(self, kind: Kind, values: Nested, path: Path) -> None:
        if arrays := _seen(values):
            here = self._here
            if (site := self._site(here, arrays, (kind, next(here.numbers)), path, path)).values:
                self.trace.add(site)

    def _add_loss(self, layer: keras.Layer, add_loss: Function, loss: Nested) -> None:
        path = self._here.calls[-1].path
        # An activity regularizer acts when the layer's call has ended.
        is_outside = id(layer) in self._layers and path[-1:] != (layer.name,)
        self._note(Kind.ADDED_LOSS, loss, (*path, layer.name) if is_outside else path)
        add_loss(loss)

    def _watch_losses(self, stack: contextlib.ExitStack) -> None:
        """Watches each Keras loss from its first use on, wherever the user's code keeps it."""
        plain, known = keras.Loss.__call__, set()

        def unreduced(loss: keras.Loss, call: Function, *args: Any) -> Tensor:
            self._note(Kind.LOSS, values := call(*args), (loss.name,))
            return values

        def reduced(loss: keras.Loss, *args: Any, **kwargs: Any) -> Tensor:
            if id(loss) not in known:
                known.add(id(loss))
                stack.enter_context(wrapped(loss, call=functools.partial(unreduced, loss)))
            return plain(loss, *args, **kwargs)

        stack.callback(setattr, keras.Loss, "__call__", plain)
        keras.Loss.__call__ = reduced

    # The backward pass.

    def _follow(
        self, values: Nested, key: Key, path: Path, maker: Path | None, source: list[Key | None]
    ) -> Nested:
        """Watches the gradients of `values`. With no `maker`, it is the layer that made each."""
        here = self._here

        def change(maker: Path, grad: Tensor) -> Tensor:
            if (site := self._site(here, _seen(grad), key, path, maker)).values:
                site.source = source[0]
                self.trace.add(site)
            return _cleaned(grad) if key in self._cleaned else grad

        def follow(x: Any) -> Any:
            if backend.replays.seen(x) is None:
                return x
            made_by = here.makers.get(id(x), (x, path))[1]
            same = backend.replays.on_gradient(x, functools.partial(change, maker or made_by))
            here.makers[id(same)] = same, made_by if key[0] == Kind.OUTPUT_GRADIENT else path
            return models.with_mask(same, models.mask_of(x))

        return keras.tree.map_structure(follow, values) if self._backward else values

    # The update.

    def _apply(
        self,
        optimizer: keras.Optimizer,
        apply: Function,
        grads: Any,
        trainable_variables: Any = None,
    ) -> Any:
        if self._here.is_applying:  # `stateless_apply` may call `apply`.
            return apply(grads, trainable_variables)
        weights = list(trainable_variables or private.trained_variables(optimizer))
        variables = [*(w for w in weights if isinstance(w, keras.Variable)), *optimizer.variables]
        before = list(map(backend.read, variables))
        with self._updating(optimizer, grads, weights) as finite:
            result = apply(finite, weights)
        after = list(map(backend.read, variables))
        for index in self._broken(variables, before, after):
            variables[index].assign(before[index])
        return result

    def _stateless_apply(
        self,
        optimizer: keras.Optimizer,
        apply: Function,
        optimizer_variables: Any,
        grads: Any,
        trainable_variables: Any,
    ) -> Any:
        weights = private.trained_variables(optimizer)
        with self._updating(optimizer, grads, weights) as finite:
            results = apply(optimizer_variables, finite, trainable_variables)
        before, after = [*trainable_variables, *optimizer_variables], [*results[0], *results[1]]
        for index in self._broken([*weights, *optimizer.variables], before, after):
            after[index] = before[index]
        return after[: len(weights)], after[len(weights) :]

    @contextlib.contextmanager
    def _updating(
        self, optimizer: keras.Optimizer, grads: Any, weights: Variables
    ) -> Iterator[Any]:
        """Notes the gradients that are not finite, and gives zeros in their place."""
        finite = list(grads)
        for index, (grad, weight) in enumerate(zip(grads, weights, strict=False)):
            if grad is not None and _is_bad(backend.entries(grad)):
                self.trace.gradients.add(self._weights.get(id(weight), -1))
                finite[index] = ops.zeros_like(backend.dense(grad, _dtype(weight)))
        self.trace.has_applied = True
        if not self.trace.updated:
            leaves = list(_optimizers.leaves(optimizer).values())
            rates = _seen([ops.convert_to_tensor(coming_rate(leaf)) for leaf in leaves])
            self.trace.rate = float(rates[0]) if len(rates) == 1 else None
        with patched(self._here, is_applying=True):
            yield finite

    def _broken(self, variables: Variables, before: list[Tensor], after: list[Tensor]) -> list[int]:
        found = [i for i, new in enumerate(after) if _is_bad(new) and not _is_bad(before[i])]
        self.trace.updated += [variables[index].path for index in found]
        return found


def _seen(values: Nested) -> list[np.ndarray]:
    return [x for x in map(backend.replays.seen, keras.tree.flatten(values)) if x is not None]


def _is_hidden(x: Any) -> bool:
    """Whether it is a float tensor that no probe can look into, such as a sparse one."""
    return ops.is_tensor(x) and "float" in str(x.dtype) and backend.replays.seen(x) is None


def _as_it_is(call: Function, /, *_: Any, **__: Any) -> Function:
    return call


def _is_bad(x: Tensor) -> bool:
    return not all(np.isfinite(array).all() for array in _seen(x))


def _dtype(x: Tensor) -> str:
    return str(keras.backend.standardize_dtype(x.dtype))


def _cleaned(x: Any, moderate: bool = False) -> Any:
    """`x` with 1 for each value that is not finite, and if `moderate` for those near overflow."""
    if (array := backend.replays.seen(x)) is None:
        return x
    limit = np.inf if not moderate else 16 if _dtype(x) == "float16" else 1e9
    if (keep := np.abs(array.astype("float64")) < limit).all():
        return x
    return models.with_mask(ops.where(keep, x, ops.ones_like(x)), models.mask_of(x))
