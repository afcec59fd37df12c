"""Checks that the script which finds a finished run is the same experiment that trained it."""

import contextlib
import math
from collections.abc import Iterator

from kerasx._util import _variables
from kerasx._util._patching import setting
from kerasx._util._types import State
from kerasx.callbacks._restoring import Restorer
from kerasx.callbacks._revising import listed
from kerasx.data import sources
from kerasx.loop.evaluation import is_by_kerasx
from kerasx.loop.run import Run
from kerasx.state import held

# Other hardware gives a score that differs by less than the first, and a repeat by less than the
# second.
_SAME_DATA, _REPEATABLE = 1e-3, 1e-6


def other_length(state: State, run: Run) -> list[str]:
    """The difference, if the saved run has trained for longer than this one is to."""
    begun = state["epochs"] + (state["batches"] is not None)
    return [f"epochs was at least {begun} and is {run.arguments['epochs']}"] * (
        run.arguments["epochs"] < begun
    )


def refuse_changes(restorer: Restorer, changes: list[str]) -> None:
    if not changes:
        return
    further = "pass `reopen=True`" if restorer.state["stopped"] else "raise `epochs`"
    if restorer.is_branch:
        advice = (
            f"That leaves the branch nothing to train. Either {further}, or give an earlier "
            "checkpoint as `start_from`."
        )
    else:
        advice = (
            "Give each experiment, trial and fold a folder of its own. To train that run further, "
            f"{further}. To go on from an earlier checkpoint, use `start_from` in a new folder."
        )
    raise ValueError(
        f"{restorer.shown} holds a finished run of another experiment: {listed(changes)}. {advice}"
    )


def validates_on_dataset(run: Run) -> bool:
    """Whether the validation data must be read to be known. Arrays are compared by checksum."""
    data = run.arguments["validation_data"]
    # The position in an iterator is not saved, so it would give other batches.
    return sources.is_loader(data) and not isinstance(data, Iterator)


@contextlib.contextmanager
def checking_score(run: Run, restorer: Restorer) -> Iterator[None]:
    """A context in which to restore a finished run, which is then validated once more.

    If the validation data gives another score than it did, it raises, and undoes the restoring.
    """
    if not validates_on_dataset(run):
        yield
        return
    before = _variables.detached(run.inventory.save("model", "optimizers"))
    yield
    if changes := _other_scores(run, restorer.state["validated"]):
        run.inventory.restore(before)
        refuse_changes(restorer, changes)


def _other_scores(run: Run, validated: int | None) -> list[str]:
    model, logs = run.model, run.latest[1]
    saved = {name[4:]: x for name, x in logs.items() if name[:4] == "val_" and type(x) is float}
    # The weights may have been rewound since, and a stateful layer was in another state.
    has_those_weights = run.agree(validated == _variables.fingerprint(model))
    if not (saved and has_those_weights) or held.find(model).layer_state:
        return []

    def scores() -> State:
        how = {"steps": run.arguments["validation_steps"], "verbose": 0, "return_dict": True}
        return dict(model.evaluate(run.arguments["validation_data"], **how))

    with run.inventory.undisturbed(), setting(is_by_kerasx, True):
        first = scores()
        names = [name for name in first if name in saved and math.isfinite(saved[name])]
        if any(math.isclose(first[name], saved[name], rel_tol=_SAME_DATA) for name in names):
            return []
        second = scores()
    # Random data or a random model would not have repeated its score in any case.
    if not all(math.isclose(first[name], second[name], rel_tol=_REPEATABLE) for name in names):
        return []
    return [
        f"on the validation data, val_{name} was {saved[name]:.5g} and is {first[name]:.5g}"
        for name in names[:1]
    ]
