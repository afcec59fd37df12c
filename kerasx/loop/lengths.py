"""How many batches each optimizer has had, and how many updates a call of `fit` makes with it."""

from collections.abc import Sequence

import keras

from kerasx._keras.optimizers import batches_given
from kerasx._util import _optimizers, _variables
from kerasx._util._types import Tensor
from kerasx.data.feed import Feed
from kerasx.loop.planned import Epochs, Planned

CLOCKS = ("steps", "batches")


def coming_epochs(feed: Feed, count: int) -> list[Epochs] | None:
    """The next `count` epochs, as the feed deals them out. None if the data does not tell."""
    places, available = range(max(count, 0)), feed.pass_length
    if not (length := feed.epoch_length or available):
        return None
    # The epoch in which the data runs out ends there, and the next one starts it again.
    whole, rest = divmod(available or 0, length)
    short = places[whole :: whole + 1] if rest else range(0)
    found = []
    for odd in (0, 1):
        cut = sum(len(half) for half in (short[::2], short[1::2]) if half and half[0] % 2 == odd)
        found += [Epochs(len(places[odd::2]) - cut, length, odd), Epochs(cut, rest, odd)]
    return found


def final_counts(model: keras.Model, coming: Sequence[Epochs]) -> dict[keras.Optimizer, int]:
    """What `iterations` of each optimizer that updates weights will be after those epochs."""
    if isinstance(model, Planned):
        batches = model._batches_by_optimizer(coming)
    else:
        every = sum(epochs.number * epochs.batches for epochs in coming)
        batches = dict.fromkeys(_optimizers.optimizers_of(model).values(), every)
    return {
        leaf: (batches_seen(leaf) + count) // (leaf.gradient_accumulation_steps or 1)
        for root, count in batches.items()
        for leaf in _optimizers.leaves(root).values()
    }


def batches_seen(optimizer: keras.Optimizer) -> int:
    """The batches that the optimizer has been given, with those that are only accumulated."""
    return _variables.to_numpy(batches_given(optimizer)).item()


def batch_count(model: keras.Model, optimizer: keras.Optimizer) -> Tensor:
    """The batches before this one, with those on which a trainer's plan skipped `optimizer`."""
    return model._count_batches() if isinstance(model, Planned) else batches_given(optimizer)
