"""One model from the mean of several members' weights (Wortsman et al. 2022)."""

from collections.abc import Sequence

import keras
import numpy as np

from kerasx._types import Data
from kerasx.control.monitor import Monitor
from kerasx.ensemble import merge
from kerasx.state import batch_norm
from kerasx.state.inventory import Inventory
from kerasx.training import steps


class Soup:
    """A `model` like the members, in which any of them can be mixed."""

    def __init__(self, members: Sequence[keras.Model], batch_norm_data: Data, force: bool) -> None:
        merge.check_same_architecture(members)
        if not force:
            merge.check_shared_start(members)
        merge.check_same_tables(members, members)
        self.members, self.batch_norm_data = members, batch_norm_data
        first = Inventory(members[0])
        self.model = first.copy(first.snapshot())
        if batch_norm_data is not None:
            batch_norm.check_data("batch_norm_data", batch_norm_data)
            batch_norm.check_fits("batch_norm_data", self.model, batch_norm_data)

    def mix(self, chosen: Sequence[int]) -> keras.Model:
        members = [self.members[index] for index in chosen]
        Inventory(self.model).show(merge.mean_state(members))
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
