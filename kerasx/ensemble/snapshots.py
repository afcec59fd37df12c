"""Members from one run (Huang et al. 2017)."""

import keras

from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Logs, State
from kerasx.loop.callback import Callback
from kerasx.state.inventory import Inventory, Snapshot


@register
class Snapshots(Callback):
    """Collects the members of an ensemble from a single training run (Huang et al. 2017).

    Use this callback with a cyclic learning rate, such as `kerasx.schedules.CosineWarmRestartsLR`.
    It copies the model's weights into memory at the end of each cycle, where the learning rate is
    lowest. Afterwards, `Ensemble(snapshots.members())` combines the copies. A second
    `fit` of the same model adds to them.

    Args:
        every_epochs: The length of a cycle, in epochs. Snapshots are taken after epochs
            `every_epochs`, `2 * every_epochs` and so on, counted from 1.
        keep: How many of the latest snapshots to keep. By default all.

    Attributes:
        epochs: The epochs, counted from 1, of the snapshots that are kept, oldest first.

    Raises:
        ValueError: If `every_epochs` or `keep` is not a whole number of at least 1.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> two_step_cycles = kerasx.schedules.CosineWarmRestartsLR(0.1, 2)
        >>> model.compile(keras.optimizers.SGD(two_step_cycles), "mse")
        >>> snapshots = kerasx.ensemble.Snapshots(every_epochs=2, keep=2)
        >>> history = model.fit(np.eye(4), np.ones(4), epochs=6, callbacks=[snapshots], verbose=0)
        >>> snapshots.epochs
        [4, 6]
        >>> len(kerasx.ensemble.Ensemble(snapshots.members()).members)
        2
    """

    epochs: list[int]
    _weights: list[Snapshot]

    def __init__(self, every_epochs: int, keep: int | None = None) -> None:
        super().__init__()
        self.every_epochs = _checks.integer("every_epochs", every_epochs, at_least=1)
        self.keep = None if keep is None else _checks.integer("keep", keep, at_least=1)
        self._reset()

    def members(self) -> list[keras.Model]:
        """Builds a model from each snapshot.

        Returns:
            A list of new, uncompiled models, oldest first.

        Raises:
            ValueError: If no snapshot has been taken yet.
        """
        if not self.epochs:
            raise ValueError(
                f"There is no snapshot yet: the first is taken after epoch {self.every_epochs}."
            )
        return list(map(Inventory(self.model).copy, self._weights))

    def get_state(self) -> State:
        return {"epochs": self.epochs, "weights": self._weights}

    def set_state(self, state: State) -> None:
        self.epochs, self._weights = state["epochs"], state["weights"]

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if (epoch + 1) % self.every_epochs == 0:
            latest = slice(-(self.keep or 0), None)
            self.epochs = [*self.epochs, epoch + 1][latest]
            self._weights = [*self._weights, self._run.inventory.snapshot()][latest]

    def _continues(self) -> bool:
        return self._host is self._run.model or super()._continues()

    def _reset(self) -> None:
        self.epochs, self._weights = [], []
