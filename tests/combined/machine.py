"""Draws a model, optimizer, callbacks and events, and holds the run to an unbroken one and NumPy.

python -m tests.combined.machine --sequences=1000 --seed=0
python -m tests.combined.machine --replay='JSON that a failure printed'
"""

import argparse
import collections
import gc
import itertools
import json
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import hypothesis
import pytest
from hypothesis import stateful

from tests.combined import oracle
from tests.combined.recipes import Drawn, one, recipes, refusal
from tests.combined.script import BETWEEN, HOOKS, Script, assert_equals_unbroken, eager, plan
from tests.combined.shrinking import shrink
from tests.helpers import BACKEND

MOST_EPOCHS, MOST_KILLS = 6, 2
MOST_RULES = 4 if BACKEND == "torch" else 3  # Elsewhere a step costs five times as much.
GOING_ON = [["second_fit"], ["set_weights"], *(["recompile", h] for h in ("new", "toggle", "same"))]
COPYING = [["pickle"], ["save_and_load", "keras"], ["save_and_load", "h5"]]


def check(recipe, events):
    """Runs one sequence, and returns the names of what took place."""
    setup = Drawn(recipe)
    branches = any(
        name == "keras.LossScaleOptimizer" or "gradient_accumulation_steps" in arguments
        for name, arguments in recipe["optimizer"]
    )
    uncompiled = eager(branches and not recipe["compiled"])
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), uncompiled:
        warnings.simplefilter("ignore")
        # The same script is run again, so nothing may be said to have changed.
        warnings.filterwarnings("error", "The run in|Another callback has overwritten|Skipping")
        arguments = setup, events, Path(folder, "broken"), recipe["resume"]["always"]
        if message := refusal(recipe):
            with pytest.raises(ValueError, match=message):
                Script(*arguments)
            return ["refused as listed"]
        script = Script(*arguments)
        assert_equals_unbroken(script, events, Path(folder, "unbroken"))
    oracle.assert_agrees(script, recipe)
    rewinds = [event for event in events if event[0] in ("train", "rewind")][: len(script.epochs)]
    names = [" ".join(event) for event in script.happened + rewinds]
    if not rewinds_to_best(recipe):
        names = [name.replace("rewind worse", "bad epoch") for name in names]
    return names + ["compiled"] * recipe["compiled"] + ["stopped"] * script.model.stop_training


def rewinds_to_best(recipe):
    return dict(recipe["callbacks"]).get("ReduceLROnPlateau", {}).get("restore_best_weights")


def may_diverge(recipe, events):
    """Whether a plateau has best weights to go back to, and stock callbacks will bear NaN."""
    since = list(itertools.takewhile(lambda event: event != ["set_weights"], reversed(events)))
    return (
        rewinds_to_best(recipe)
        and ["train"] in since
        # It would take the first epoch of a fit for the best, NaN or not.
        and "keras.EarlyStopping" not in dict(recipe["callbacks"])
    )


def is_valid(recipe, events):
    return events[:1] == [["train"]] and all(
        may_diverge(recipe, events[:index])
        for index, event in enumerate(events)
        if event == ["rewind", "diverged"]
    )


class Machine(stateful.RuleBasedStateMachine):
    """The rules write a script, which runs at the end: `fit` must know its epochs beforehand."""

    def __init__(self, run):
        super().__init__()
        self.run, self.recipe, self.events = run, None, [["train"]]

    def has_room(self):
        return len(plan(self.events)[1]) < MOST_EPOCHS - 1

    def between_fits(self, event, then_train):
        self.events += [event] + [["train"]] * (then_train and self.has_room())

    @stateful.initialize(recipe=recipes())
    def begin(self, recipe):
        self.recipe = recipe

    @stateful.precondition(has_room)
    @stateful.rule(how=one("worse", "worse", "diverged"), train_first=one(False, True))
    def rewind(self, how, train_first):
        self.events += [["train"]] * train_first
        self.events.append(["rewind", how if may_diverge(self.recipe, self.events) else "worse"])

    @stateful.precondition(lambda self: len(plan(self.events)[2]) < MOST_KILLS)
    @stateful.rule(hook=one(*HOOKS), train_first=one(True, False))
    def interrupt(self, hook, train_first):
        self.events += [["train"]] * (train_first or self.events[-1][0] in BETWEEN)
        self.events.append(["interrupt", hook])

    @stateful.rule(event=one(*GOING_ON), then_train=one(True, False))
    def fit_again(self, event, then_train):
        self.between_fits(event, then_train)

    # A trip through a file costs as much as all the training, so there is only one.
    @stateful.precondition(lambda self: not any(event in COPYING for event in self.events))
    @stateful.rule(event=one(*COPYING), then_train=one(True, False))
    def copy(self, event, then_train):
        self.between_fits(event, then_train)

    def teardown(self):
        # Hypothesis also comes here from a draw that it has given up.
        if self.recipe is not None and len(self.events) > 1 and sys.exception() is None:
            self.run(self.recipe, [*self.events, ["train"]])


def sequences(count, seed):
    """So many different pairs of a recipe and events. The seed decides which."""
    chosen = {}
    # Hypothesis's first example is the simplest, and later ones vary the second but slightly.
    settings = hypothesis.settings(
        max_examples=2,
        stateful_step_count=MOST_RULES,
        deadline=None,
        database=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    def keep(recipe, events):
        # A run is too dear for a repeat, or for events of a single kind.
        if len({event[0] in BETWEEN or event[0] for event in events} - {"train"}) > 1:
            key = json.dumps([recipe["optimizer"], recipe["callbacks"]], sort_keys=True)
            chosen.setdefault(key, (recipe, events))

    for attempt in itertools.count():
        machine = hypothesis.seed(f"{seed} {attempt}")(lambda: Machine(keep))
        stateful.run_state_machine_as_test(machine, settings=settings)
        if len(chosen) >= count:
            return list(chosen.values())[:count]


def replay_command(recipe, events):
    text = json.dumps([recipe, events], separators=(",", ":"))
    return f"KERAS_BACKEND={BACKEND} python -m tests.combined.machine --replay='{text}'"


def attempt(recipe, events, tally=None):
    """The kind of a sequence's failure and its whole message, or None if it passes."""
    try:
        happened = check(recipe, events)
    except (Exception, pytest.fail.Exception) as error:
        if isinstance(error, AssertionError):
            return str(error).strip().splitlines()[0], str(error)
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} in {Path(place.filename).name}:{place.lineno}", str(error)
    if tally is not None:
        tally.update(happened)
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sequences", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink", type=int, default=10, help="how many failures to cut down")
    parser.add_argument("--replay", type=json.loads, help="runs this sequence alone")
    options = parser.parse_args()
    if options.replay:
        print("passed:", ", ".join(check(*options.replay)))
        return 0

    gc.freeze()  # The collector would walk the frameworks again and again.
    gc.set_threshold(50_000)
    began, tally, failures = time.process_time(), collections.Counter(), collections.Counter()
    drawn = sequences(options.sequences, options.seed)
    for sequence in drawn:
        if (failure := attempt(*sequence, tally)) is None:
            continue
        kind = failure[0]
        if failures.total() < options.shrink:
            sequence = shrink(
                *sequence, lambda *s, kind=kind: is_valid(*s) and (attempt(*s) or [0])[0] == kind
            )
            failure = attempt(*sequence) or failure
            parts = [*sequence[0]["optimizer"][:-1], *sequence[0]["callbacks"], *sequence[1]]
            kind += f" [{', '.join(sorted({part[0] for part in parts} - {'train'}))}]"
        if not failures[kind]:
            print(f"FAILED: {kind}\n{failure[1][:800]}\n{replay_command(*sequence)}\n", flush=True)
        failures[kind] += 1

    seconds = time.process_time() - began
    print(
        f"{len(drawn)} sequences on {BACKEND} in {seconds:.0f} s of CPU: {failures.total()} failed"
    )
    for title, counts in (("In those that passed:", tally), ("Failures:", failures)):
        print(title, *(f"{count:7} {name}" for name, count in sorted(counts.items())), sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
