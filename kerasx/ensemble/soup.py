"""One model from the mean of several members' weights (Wortsman et al. 2022)."""

from collections.abc import Sequence

import keras
import numpy as np

from kerasx._types import Data
from kerasx.control.monitor import Monitor
from kerasx.ensemble import kinship, merge
from kerasx.ensemble.members import label, shares
from kerasx.ensemble.merge_rules import Rule
from kerasx.state import batch_norm
from kerasx.state.inventory import Inventory
from kerasx.training import steps


class Soup:
    """A `model` like the members, in which any of them can be mixed."""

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
        kinship.check_same_architecture(self.members, names)
        if not force:
            kinship.check_shared_start(self.members, names)
        kinship.check_same_tables(self.members, names)
        kinship.warn_of_other_settings(self.members, names)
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
        """From the best member on, keeps each that does not make the soup worse."""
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
