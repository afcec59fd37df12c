"""Finds out which NaN or infinity has made a step fail.

The first one need not be the cause, since targets may be masked with NaN and logits with -inf. So
each is tested: the step must still fail when the later ones are made finite, and must fail less
when this one is.
"""

import bisect
import collections
import functools
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from kerasx._util import _variables
from kerasx.callbacks._named_layers import named_layers, owner, weights_of
from kerasx.callbacks._replay import Replay
from kerasx.callbacks._trace import Key, Kind, Site, Trace, bad_values

_FORWARD = (Kind.INPUT, Kind.OUTPUT)
_BACKWARD = (Kind.OUTPUT_GRADIENT, Kind.INPUT_GRADIENT)
_MOST_PATTERNS = 4  # Rows are told apart by where their bad values are, if there are few such ways.
_MOST_TESTED = 32  # Each site costs a replay or two.


class Cause(NamedTuple):
    """The fields of a report, and a sentence without its rows."""

    stage: str
    layer: str | None
    rows: Collection[int]
    facts: str


class Search:
    """The search for the cause of one bad step. Make it while the state is that before the step."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._model = replay, replay.model
        self._layers = named_layers(self._model)
        self._broken_before = _variables.non_finite(self._model)
        self._bad_penalties = [
            weight
            for weight in self._model.trainable_weights
            if weight.regularizer is not None and not _is_finite(weight.regularizer(weight))
        ]

    def cause(self) -> Cause | None:
        """None if the step does not fail when it runs eagerly."""
        self._plain = plain = self._replay()
        if not self._harm(plain):
            return None
        if found := self._in_inputs():
            return found
        if plain.losses:
            return self._in_layers() or self._in_loss()
        return self._in_gradients() or self._in_update()

    def _harm(self, trace: Trace) -> set[object]:
        """How a replay fails, at the first stage at which the untouched one does."""
        if self._plain.losses:
            sites = trace.of(Kind.LOSS, Kind.ADDED_LOSS) if trace.losses else []
            return {*trace.losses, *((s.key, row) for s in sites for row in s.rows or [None])}
        return {*trace.gradients} if self._plain.gradients else {*trace.updated, *trace.broken}

    def _fresh_after(self, time: int) -> set[Key]:
        """The later sites that fail by themselves, which a replay cleans to test one alone."""
        sites = self._plain.of(*_FORWARD) if self._plain.losses else []
        return {site.key for site in sites if site.is_fresh and site.time > time}

    def _failing(self, rows: set[int]) -> set[int]:
        """Those of `rows` whose loss is not finite, if the loss tells of any."""
        losses = self._plain.of(Kind.LOSS) if self._plain.losses else []
        return rows & {row for site in losses for row in site.rows}

    # Inputs.

    def _in_inputs(self) -> Cause | None:
        replay, later = self._replay, self._fresh_after(-1)
        if not replay.inputs:
            return None
        anyway, rows, facts = self._harm(replay({}, cleaned=later)), set[int](), []
        for index, array in replay.inputs.items():
            is_plain = len(replay.inputs) == 1 and not later
            if (
                self._harm(self._plain if is_plain else replay({index: None}, cleaned=later))
                - anyway
            ):
                own = self._harmful_rows(index, later, anyway)
                values = bad_values(array[sorted(own)] if own else array)
                rows |= own
                facts.append(f"{replay.name_of(index)} holds {_listed(values)}")
        return Cause("input", None, rows, " and ".join(facts)) if facts else None

    def _harmful_rows(self, index: int, later: set[Key], anyway: set[object]) -> set[int]:
        """The rows of an input that are not finite, without those whose values the model masks."""
        array, rows = self._replay.inputs[index], self._replay.rows_of(index)
        failing, groups = self._failing(rows), collections.defaultdict(list)
        places = {row: np.isfinite(array[row]).tobytes() for row in rows}
        places = places if len({*places.values()}) <= _MOST_PATTERNS else {}
        for row in sorted(rows):  # To test each row alone would take too many replays.
            values = sorted(bad_values(array[row : row + 1]))
            groups[row in failing, places.get(row), *values].append(row)
        harmful = [
            group
            for group in (groups.values() if len(groups) > 1 else ())
            if self._harm(self._replay({index: group}, cleaned=later)) - anyway
        ]
        return {row for group in harmful for row in group} or rows

    # The forward pass.

    def _in_layers(self) -> Cause | None:
        sites = self._plain.of(*_FORWARD)

        @functools.cache
        def harm_up_to(index: int) -> set[object]:
            later = self._fresh_after(sites[index].time)
            return self._harm(self._replay(cleaned=later) if later else self._plain)

        # A deep or recurrent model may have thousands of harmless ones before the cause.
        places = range(len(sites))
        is_harmful = bool(sites and harm_up_to(0))
        first = 0 if is_harmful else bisect.bisect(places, 0, key=lambda i: bool(harm_up_to(i)))
        for index in places[first : first + _MOST_TESTED]:
            site = sites[index]
            # After an overflow, values that are merely huge would overflow in the next layer.
            start = np.inf if site.values == {"-inf"} else site.time
            cleaned = {site.key, *self._fresh_after(site.time)}
            if harm_up_to(index) - self._harm(self._replay(cleaned=cleaned, cleaned_after=start)):
                return self._layer_cause(site)
        return None

    def _layer_cause(self, site: Site) -> Cause:
        values, path, maker = _listed(site.values), "/".join(site.path), "/".join(site.maker)
        if site.key[0] == Kind.OUTPUT:
            facts = f"the output of '{path}' holds {values}"
        elif site.maker == site.path:
            facts = f"the input of '{path}' holds {values} once it is cast to the layer's type"
        else:
            facts = f"'{maker}' computes {values}, and passes it to '{site.path[-1]}'"
        rows = site.rows
        if site.values == {"-inf"}:  # Such as a mask, which only some labels fall on.
            rows = self._failing(rows) or rows
        return Cause("layer", site.maker[-1], rows, facts + self._earlier_damage())

    def _earlier_damage(self) -> str:
        if not self._broken_before:
            return ""
        return f", and the weight {self._broken_before[0]} was not finite before the step"

    def _in_loss(self) -> Cause:
        if losses := self._plain.of(Kind.LOSS):
            rows = {row for site in losses for row in site.rows}
            facts = f"the loss '{losses[0].path[-1]}' is {_listed(losses[0].values)}"
            return Cause("loss", None, rows, facts)
        for site in self._plain.of(Kind.ADDED_LOSS):
            path = site.path or (self._model.name,)
            facts = f"the loss that '{'/'.join(path)}' adds is {_listed(site.values)}"
            return Cause("loss", path[-1], site.rows, facts)
        for weight in self._bad_penalties:
            facts = f"the regularizer of {weight.path} is not finite"
            return Cause("loss", owner(self._model, weight.path), (), facts)
        return Cause("loss", None, (), f"'{self._plain.losses[0]}' is not finite")

    # The backward pass.

    def _in_gradients(self) -> Cause | None:
        plain = self._plain
        if plain.has_applied and not plain.gradients:
            return None
        try:
            sites = self._replay(backward=True).of(*_BACKWARD)
        except Exception:  # Forward-mode derivatives, for one, cannot pass a probe.
            sites = []
        # An infinite gradient may end in a `where` or a ReLU, and so reach no weight.
        for site in sites[:_MOST_TESTED]:
            if self._harm(plain) - self._harm(self._replay(backward=True, cleaned={site.key})):
                return self._gradient_cause(site)
        if not plain.gradients:
            return self._gradient_cause(sites[0]) if sites else None
        return self._weight_cause()

    def _gradient_cause(self, site: Site) -> Cause:
        source = site.source and self._plain.sites.get(site.source)
        if source and self._follows_from(site, source):
            return self._layer_cause(source)
        values, maker = _listed(site.values), "/".join(site.maker)
        if site.key[0] == Kind.OUTPUT_GRADIENT and len(site.maker) >= len(site.path):
            facts = f"the gradient that the loss sends to '{maker}' holds {values}"
        else:
            facts = f"'{maker}' gets a finite gradient, and passes back {values}"
        return Cause("gradient", site.maker[-1], site.rows, f"the loss is finite, but {facts}")

    def _follows_from(self, gradient: Site, source: Site) -> bool:
        """Whether a gradient is bad because of values that the loss has survived."""
        if gradient.key == (Kind.INPUT_GRADIENT, source.key[1]):  # The layer's own output.
            return True
        return gradient.key not in self._replay(backward=True, cleaned={source.key}).sites

    def _weight_cause(self) -> Cause:
        """Blames the last layer that has such a weight, which the backward pass reaches first."""
        weights, found = self._model.weights, []
        bad = {id(weights[index]) for index in self._plain.gradients if index >= 0}
        for index, layer in enumerate(self._layers):
            time, source = self._plain.called.get(index, (-1, None))
            found += [(time, source, layer, w) for w in weights_of(layer) if id(w) in bad]
        if not found:
            return Cause("gradient", None, (), "the loss is finite, but its gradient is not")
        _, source, layer, weight = max(found, key=lambda entry: entry[0])
        if source in self._plain.sites:
            return self._layer_cause(self._plain.sites[source])
        facts = f"the loss is finite, but the gradient of {weight.path} is not"
        return Cause("gradient", layer.name, (), facts)

    def _in_update(self) -> Cause:
        plain = self._plain
        path = [*plain.updated, *plain.broken][0]
        facts = f"the loss and the gradient are finite, but the new value of {path} is not"
        if plain.updated and plain.rate is not None:
            facts += f", at a learning rate of {plain.rate:.4g}"
        return Cause("update", owner(self._model, path), (), facts)


def _is_finite(value: object) -> bool:
    return bool(np.isfinite(_variables.as_array(value)).all())


def _listed(values: Iterable[str]) -> str:
    return " and ".join(name for name in ("NaN", "inf", "-inf") if name in values)
