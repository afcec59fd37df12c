"""What the tests of reading a run share."""

from tests.helpers import BACKEND, counter


def eager(optimizer=None):
    """A counter that is not traced, where that saves time."""
    return counter(optimizer, run_eagerly=BACKEND != "jax")


def kinds(run):
    return [event.kind for event in run.events]


def places(run, kind):
    return [(event.epoch, event.step) for event in run.events if event.kind == kind]
