"""Lets each `WarmupDecay` of a resumed run go on from where it was, and end with the run."""

import keras

from kerasx._keras import functions
from kerasx._util import _optimizers
from kerasx._util._types import State
from kerasx.data.position import ResumableFeed
from kerasx.loop import lengths, totals
from kerasx.loop.planned import Planned
from kerasx.loop.run import Run
from kerasx.state import optimizers


def describe(run: Run) -> State:
    """What a checkpoint holds under "spans": the run's length, and the curves made for it."""
    curves = {
        key: [[schedule.total_steps, schedule._stretch] for schedule in totals.schedules(leaf)]
        for key, leaf in _leaves(run.model).items()
    }
    return {"length": _length(run), "curves": curves}


def restore(run: Run, state: State, waiting: list[keras.Optimizer], has_changes: bool) -> list[str]:
    """Call it when the optimizers are restored. Returns the changes of length, in words.

    Args:
        run: The run.
        state: Its checkpoint.
        waiting: The optimizers that are about to make one update with no batch.
        has_changes: Whether any setting differs from the saved one.
    """
    leaves, saved = _leaves(run.model), state["spans"]
    # Skipped updates move the end too, but an unbroken run would not have followed that.
    is_same = saved["length"] == _length(run) and not (
        has_changes and isinstance(run.model, Planned)
    )
    ends = _final_counts(run, state) if (leaves or not is_same) and run.has_epochs_left else {}
    changes = []
    for key, leaf in leaves.items():
        own, curves = totals.schedules(leaf), saved["curves"].get(key, [])
        is_known = len(curves) == len(own)
        keeps = is_known and (is_same or not ends)
        if saved["length"] is None:  # The script has counted as it did in an earlier release.
            keeps |= [total for total, _ in curves] == [schedule.total_steps for schedule in own]
        for index, schedule in enumerate(own):
            if schedule._set_by_fit and is_known:
                schedule.total_steps, stretch = curves[index]
                schedule._stretch = stretch and tuple(stretch)
            # A new schedule has no place to go on from, and neither has that of a finished run.
            schedule._is_spent = not is_known or state["epochs"] >= state.get("last_epoch", 0)
        if ends and not keeps:
            for schedule, step, end in totals.spans(leaf, ends[leaf] + (leaf in waiting)):
                if schedule._set_by_fit and end > 0:
                    if is_known and end != schedule.total_steps:
                        changes.append(
                            f"WarmupDecay total_steps was {schedule.total_steps} and is {end}"
                        )
                    schedule._end_at(end, step)
        functions.set_train_function(run.model, None)
    for leaf, count in ends.items() if saved["length"] not in (None, _length(run)) else ():
        totals.refuse_zero(leaf, count)
    return list(dict.fromkeys(changes))


def _final_counts(run: Run, state: State) -> dict[keras.Optimizer, int]:
    feed, done, read = run.feed, state["batches"] or 0, 0
    assert isinstance(feed, ResumableFeed)
    if "data" in state:
        *_, read, done = feed.place(state["data"], done)
    coming = lengths.coming_epochs(feed, run.arguments["epochs"] - run.epoch, done, read)
    return {} if coming is None else lengths.final_counts(run.model, coming)


def _leaves(model: keras.Model) -> dict[str, keras.Optimizer]:
    steered = [part for part in _optimizers.all_optimizers(model) if _optimizers.is_leaf(part)]
    having = [leaf for leaf in steered if totals.schedules(leaf)]
    return {k: o for k, o in optimizers.by_key(model).items() if o in having} if having else {}


def _length(run: Run) -> list[int | None]:
    """What decides how many updates are left."""
    sizes = [leaf.gradient_accumulation_steps for leaf in run.optimizers().values()]
    return [run.arguments["epochs"], run.feed.epoch_length, run.feed.pass_length, *sizes]
