"""A few sequences of the machine, the same each time. `machine.py` says how to run many."""

import json

import pytest

from tests.combined import machine
from tests.combined.shrinking import shrink
from tests.helpers import BACKEND

COUNT = {"torch": 12, "tensorflow": 4, "jax": 3}[BACKEND]


@pytest.fixture(scope="module")
def drawn():
    return machine.sequences(COUNT, seed=BACKEND)


@pytest.mark.parametrize("number", range(COUNT))
def test_a_drawn_run_equals_the_unbroken_one_and_numpy(drawn, number):
    print(machine.replay_command(*drawn[number]))
    assert machine.check(*drawn[number])


def test_the_seed_decides_the_sequences_and_they_can_be_replayed(drawn):
    assert machine.sequences(COUNT, seed=BACKEND) == drawn != machine.sequences(COUNT, seed=1)
    for sequence in drawn:
        assert json.loads(machine.replay_command(*sequence).split("'")[1]) == list(sequence)


def test_shrinking_leaves_what_a_failure_needs(drawn):
    recipe, events = drawn[0]
    recipe, events = shrink(recipe, [["pickle"], *events], lambda _, left: ["pickle"] in left)
    assert (recipe["callbacks"], len(recipe["optimizer"]), events) == ([], 1, [["pickle"]])
