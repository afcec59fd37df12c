"""One model from the mean of several members' weights (Wortsman et al. 2022)."""

from collections.abc import Sequence

import keras
import numpy as np

from kerasx._keras import optimizers
from kerasx._util._types import Data
from kerasx.backends import backend
from kerasx.callbacks._monitor import Monitor
from kerasx.ensemble import merge, mergeable
from kerasx.ensemble.members import compile_like, label, shares
from kerasx.ensemble.merge_rules import Rule
from kerasx.ensemble.predictor import Predictor
from kerasx.state import batch_norm
from kerasx.state.inventory import Inventory
from kerasx.training import steps


class SoupMaker(Predictor):
    """The methods of `Ensemble` that average its members into one model."""

    def uniform_soup(self, *, batch_norm_data: Data = None, force: bool = False) -> keras.Model:
        """Averages the weights of all members into one model (Wortsman et al. 2022).

        This "model soup" predicts at the cost of one member. The members must have been trained
        from the same weights, as with `shared_start=True`. They count by `member_weights`.

        Args:
            batch_norm_data: Data from which to recompute `BatchNormalization` statistics: input
                arrays, `(x, y)`, or a finite dataset. By default they are averaged like weights.
            force: Whether to accept members that do not seem to share a starting point, which
                means that their kernels have a correlation below 0.3.

        Returns:
            A new model of the members' architecture. If the ensemble is compiled, so is the
                model, with the first member's loss and metrics and a fresh copy of its optimizer.

        Raises:
            ValueError: If the members differ in architecture or vocabulary, or, without `force`,
                do not seem to share a starting point.
        """
        return self._soup(batch_norm_data, force).mix()

    def greedy_soup(
        self,
        validation_data: Data,
        *,
        monitor: str = "loss",
        mode: str = "auto",
        batch_norm_data: Data = None,
        force: bool = False,
    ) -> keras.Model:
        """Averages the weights of those members that help on validation data into one model.

        It starts with the best member, tries the others from best to worst, and keeps each that
        does not make the average worse (Wortsman et al. 2022). The members must have been trained
        from the same weights, as with `shared_start=True`. They count by `member_weights`. The
        ensemble must be compiled.

        Args:
            validation_data: `(x, y)`, `(x, y, sample_weight)`, or a dataset that can be read many
                times.
            monitor: The name of the loss or compiled metric to compare, with or without `val_`.
            mode: `"min"` if lower is better, `"max"` if higher is, or `"auto"` to infer that from
                the metric.
            batch_norm_data: Data from which to recompute `BatchNormalization` statistics: input
                arrays, `(x, y)`, or a finite dataset. By default they are averaged like weights.
            force: Whether to accept members that do not seem to share a starting point, which
                means that their kernels have a correlation below 0.3.

        Returns:
            A new model of the members' architecture. If the ensemble is compiled, so is the
                model, with the first member's loss and metrics and a fresh copy of its optimizer.

        Raises:
            ValueError: If the members differ in architecture or vocabulary, or, without `force`,
                do not seem to share a starting point. Also if `monitor` is not a logged metric.
        """
        judge = Monitor(monitor, mode)
        self._columns.check_packed(validation_data)
        return self._soup(batch_norm_data, force).mix_greedily(validation_data, judge)

    def _soup(self, batch_norm_data: Data, force: bool) -> "Soup":
        self._columns.check_packed(batch_norm_data)
        soup = Soup(self.members, self._combiner.shares, batch_norm_data, force)
        if self.compiled:
            with backend.scope(self):
                optimizer = optimizers.clone(self.members[0].optimizer)
            compile_like(self, soup.model, optimizer, self.members[0])
        return soup


class Soup:
    """Holds a `model` of the members' architecture, which `mix` gives their mean weights."""

    def __init__(
        self,
        members: Sequence[keras.Model],
        weights: Sequence[float],
        batch_norm_data: Data,
        force: bool,
    ) -> None:
        counted = [index for index, weight in enumerate(weights) if weight]
        names = [label(members, index) for index in counted]
        self.members, self.weights = [members[i] for i in counted], [weights[i] for i in counted]
        mergeable.check_same_architecture(self.members, names)
        if not force:
            mergeable.check_shared_start(self.members, names)
        mergeable.check_same_tables(self.members, names)
        mergeable.check_same_settings(self.members, names)
        self.batch_norm_data, self.model = batch_norm_data, Inventory(self.members[0]).blank_copy()
        if batch_norm_data is not None:
            batch_norm.check_data("batch_norm_data", batch_norm_data)
            batch_norm.check_fits("batch_norm_data", self.model, batch_norm_data)

    def mix(self, chosen: Sequence[int] | None = None) -> keras.Model:
        chosen = range(len(self.members)) if chosen is None else chosen
        rule = Rule(
            "mean", shares("member_weights", [self.weights[i] for i in chosen], len(chosen))
        )
        merge.merge_into([self.model], [self.members[i] for i in chosen], rule)
        if self.batch_norm_data is not None:
            batch_norm.recompute(self.model, self.batch_norm_data)
        return self.model

    def mix_greedily(self, validation_data: Data, judge: Monitor) -> keras.Model:
        """Tries members from best to worst, and keeps each that does not make the soup worse."""
        x, y, weights = keras.utils.unpack_x_y_sample_weight(validation_data)

        def cost(chosen: list[int]) -> float:
            model = self.mix(chosen)
            logs = model.evaluate(x, y, sample_weight=weights, verbose=0, return_dict=True)
            logs |= {f"val_{name}": value for name, value in logs.items()}
            if judge.name not in logs:
                raise judge.missing(logs)
            return judge.cost(logs, model)

        with steps.driven(self.model):
            alone = np.nan_to_num([cost([i]) for i in range(len(self.members))], nan=np.inf)
            first, *others = np.argsort(alone, kind="stable").tolist()
            chosen, best = [first], alone[first]
            for index in others:
                if (found := cost([*chosen, index])) <= best:
                    chosen, best = [*chosen, index], found
        return self.mix(chosen)
