"""Makes and builds a trainer's optimizers, one for each network that learns."""

import itertools
from collections.abc import Mapping
from typing import Any

import keras

from kerasx._util import _optimizers
from kerasx.backends import backend
from kerasx.training.group_model import scaled_if_needed

# By network: the name of the argument of `compile`, for error messages, and what it holds.
Given = Mapping[str, tuple[str, Any]]


def make(trainer: keras.Model, given: Given) -> dict[str, keras.Optimizer]:
    """Turns names and factories into optimizers, and refuses one that two networks share."""
    with backend.scope(trainer):
        made = {
            name: scaled_if_needed(_optimizers.make_optimizer(*argument), trainer)
            for name, argument in given.items()
        }
    for a, b in itertools.combinations(made, 2):
        if _optimizers.share_parts([made[a], made[b]]):
            raise ValueError(
                f"`{given[a][0]}` and `{given[b][0]}` are the same object, but each network "
                "needs its own state. Make two, or pass a factory."
            )
    return made


def build(trainer: keras.Model) -> None:
    """Creates each optimizer's state. The networks must be built, and the trainer compiled."""
    networks = trainer._networks
    networks.check(trainer, trainer.optimizer.names)
    with backend.scope(trainer):
        for name in trainer.optimizer.names:
            if not (optimizer := trainer.get_optimizer(name)).built:
                optimizer.build(networks.trainable_weights(name))
    trainer.optimizer.build([])
