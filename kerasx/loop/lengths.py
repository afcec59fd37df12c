"""How many batches each optimizer has had, and how many updates a call of `fit` makes with it."""

from collections.abc import Sequence

import keras

from kerasx._keras.optimizers import batches_given
from kerasx._util import _optimizers, _variables
from kerasx._util._types import Tensor
from kerasx.data.feed import Feed
from kerasx.loop.planned import Epochs, Planned

CLOCKS = ("steps", "batches")


def coming_epochs(feed: Feed, count: int, done: int = 0, read: int = 0) -> list[Epochs] | None:
    """The next `count` epochs, as the feed deals them out. None if the data does not tell.

    Args:
        feed: The data.
        count: How many epochs there are, with one that has begun.
        done: The batches that the first of them has had.
        read: The batches of the current pass over the data that have been read.
    """
    available, count = feed.pass_length, max(count, 0)
    if not (length := feed.epoch_length or available):
        return None
    found, first = list[Epochs](), 0
    if count and (done or read):
        left = max(available - read, 0) if available else count * length
        batches = min(max(length - done, 0), left) if feed.epoch_length else left
        whole, rest = divmod(left - batches, length)
        places = range(1, min(count, 1 + whole + bool(rest and available)))
        found, first = (
            [Epochs(1, batches, 0), *_by_parity(places, length, whole, rest)],
            places.stop,
        )
    # The epoch in which the data runs out ends there, and the next one starts it again.
    whole, rest = divmod(available or 0, length)
    return found + _by_parity(range(first, count), length, whole, rest)


def _by_parity(places: range, length: int, whole: int, rest: int) -> list[Epochs]:
    """The epochs at `places`. After each `whole` of them comes one of `rest` batches, if any."""
    short, found = places[whole :: whole + 1] if rest else range(0), []
    for odd in (0, 1):
        every, cut = (
            sum(len(half) for half in (some[::2], some[1::2]) if half and half[0] % 2 == odd)
            for some in (places, short)
        )
        found += [Epochs(every - cut, length, odd), Epochs(cut, rest, odd)]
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
