"""The classes that a flag may name, and finding a name however it was typed."""

import difflib
from collections.abc import Collection
from types import ModuleType

import keras
from keras.optimizers.schedules import LearningRateSchedule

from kerasx import callbacks, optimizers, schedules
from kerasx._util._secrets import hidden

# Left out: those that need a function, or would send the logs over the network.
STOCK_CALLBACKS = (
    "BackupAndRestore",
    "CSVLogger",
    "EarlyStopping",
    "ModelCheckpoint",
    "SwapEMAWeights",
    "TensorBoard",
    "TerminateOnNaN",
)


def _subclasses(base: type, module: ModuleType, names: Collection[str]) -> dict[str, type]:
    left_out = ("Callback", "GradientTreatment", "MultiOptimizer", "Schedule")
    found = {name: getattr(module, name) for name in names if name not in left_out}
    return {
        name: value
        for name, value in found.items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }


_stock_schedules = keras.optimizers.schedules
CLASSES = {
    "schedule": _subclasses(LearningRateSchedule, _stock_schedules, dir(_stock_schedules))
    | _subclasses(LearningRateSchedule, schedules, schedules.__all__),
    "optimizer": _subclasses(keras.Optimizer, keras.optimizers, dir(keras.optimizers))
    | _subclasses(keras.Optimizer, optimizers, optimizers.__all__),
    "callback": _subclasses(keras.callbacks.Callback, keras.callbacks, STOCK_CALLBACKS)
    | _subclasses(keras.callbacks.Callback, callbacks, callbacks.__all__),
}


def find_class(kind: str, typed: str) -> type:
    """Returns the schedule, optimizer or callback class of that name."""
    holders = [other for other, classes in CLASSES.items() if _plain(typed) in map(_plain, classes)]
    if holders and kind not in holders:
        raise ValueError(f"{typed!r} is among the {holders[0]}s, not the {kind}s")
    return CLASSES[kind][find_name(kind, typed, CLASSES[kind])]


def find_name(what: str, typed: str, names: Collection[str]) -> str:
    """Returns the name that matches `typed`, ignoring case, underscores and hyphens."""
    by_plain = {_plain(name): name for name in names}
    if _plain(typed) in by_plain:
        return by_plain[_plain(typed)]
    nearest = difflib.get_close_matches(_plain(typed)[:100], by_plain, n=1)
    hint = f" Did you mean {by_plain[nearest[0]]!r}?" if nearest else ""
    raise ValueError(
        f"Unknown {what} {hidden(typed)[:100]!r}.{hint} Known: {', '.join(sorted(names))}"
    )


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", "").replace("-", "")
