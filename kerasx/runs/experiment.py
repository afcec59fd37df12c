"""What else must be the same, beside the settings, for a finished run to be returned.

None of it changes how an unfinished run goes on, or it may change without a warning.
"""

import collections
import zlib
from collections.abc import Iterable, Sequence

import keras
import numpy as np

from kerasx._keras import models
from kerasx._keras.seeds import users_seed
from kerasx._util import _variables
from kerasx._util._types import Arguments
from kerasx.runs import contents, settings, stamps, stores
from kerasx.runs.callbacks import Resumable

_MOST_SAMPLED = 4096


def start(
    model: keras.Model, fit: Arguments, has_run_here: bool, written: Iterable[str]
) -> settings.Settings:
    """What made the run's first state.

    Args:
        model: The model as the script has made it.
        fit: The arguments of `fit`.
        has_run_here: Whether this model has been trained in the folder, and so shows a later state.
        written: The paths that the run's callbacks write.
    """
    found: Arguments = {"the global seed": users_seed()}
    for index, layer in enumerate(models.all_layers(model)):
        found |= {
            f"layer {index} {k}": v for k, v in settings.seeds_and_initializers(layer).items()
        }
    if not has_run_here:
        found["initial_epoch"] = fit["initial_epoch"]
        found |= _initial_weights(model, written)
    return settings.described(found)


def _initial_weights(model: keras.Model, written: Iterable[str]) -> Arguments:
    """Their `mark`, under a name that is the same only if the script is sure to repeat them."""
    if users_seed() is None:
        return {}
    # The script may load its start from a file that the run has since improved.
    paths = [path for each in written if stamps.can_hold(each) for path in stores.existing(each)]
    if (found := mark(model)) in [(stamps.read(path) or {}).get("mark") for path in paths]:
        return {}
    held = [value for layer in models.all_layers(model) for value in vars(layer).values()]
    seeds = [getattr(x, "seed", None) for x in held if isinstance(x, keras.Initializer)]
    draws = [keras.backend.backend(), *(seed for seed in seeds if isinstance(seed, int))]
    return {f"the checksum of the initial weights (draw {zlib.crc32(repr(draws).encode())})": found}


def details(model: keras.Model, fit: Arguments, callbacks: Sequence[object]) -> settings.Settings:
    """What the datasets hold, and the arguments of the callbacks that only watch."""
    data = {"the data": fit["x"], "validation_data": fit["validation_data"]}
    found: Arguments = {
        f"{name}'s {key}": value
        for name, dataset in data.items()
        if contents.is_dataset(dataset) and not hasattr(dataset, "arrays")
        for key, value in contents.of_dataset(dataset).items()
    }
    nested = [x for c in callbacks if isinstance(c, Resumable) for x in c._nested_callbacks()]
    watchers = [c for c in (*callbacks, *nested) if isinstance(c, Resumable) and c._only_watches]
    seen = collections.Counter[str]()
    for callback in watchers:
        seen[name := type(callback).__name__] += 1
        label = name if seen[name] == 1 else f"{name} {seen[name]}"
        found |= {f"{label} {key}": value for key, value in callback._details().items()}
    acting = sorted(type(c).__name__ for c in watchers if c._changes_results)
    return settings.described(found | {"the list of further callbacks": acting}, model)


def mark(model: keras.Model) -> float:
    """A random projection of the weights, rounded so that other hardware gives the same."""
    signs, total = np.random.RandomState(0).choice([-1, 1], 2 * _MOST_SAMPLED), 0.0
    for weight in filter(_variables.is_float, model.weights):
        if not _variables.is_sharded(weight):
            numbers = _variables.to_numpy(weight).ravel()
            sample = numbers[:: numbers.size // _MOST_SAMPLED + 1].astype("float64")
            total += np.where(np.isfinite(sample), sample, 0) @ signs[: len(sample)]
            signs = np.roll(signs, 1)
    return float(f"{total:.4g}")
