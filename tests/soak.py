"""Kills training processes at random moments, and checks that each run still ends bit-identical.

python -m tests.soak [KILLS]
"""

import collections
import itertools
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import keras

from tests import runs


def _train(kind, folder, pipe):
    telling = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: pipe.send(epoch))
    pipe.send(runs.run(kind, folder, [telling]))


def attempt(kind, folder, rng=None, in_save=False):
    """Runs the script once, and returns its result. With `rng`, kills it if it gets the chance."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.runs"])
    pipe, theirs = context.Pipe()
    process = context.Process(target=_train, args=(kind, folder, theirs))
    process.start()
    theirs.close()
    try:
        # The first epoch is mostly tracing, so kills come in the second or third.
        for _ in range(rng.randint(2, 3)) if rng else itertools.count():
            if isinstance(message := pipe.recv(), dict):
                return message
        deadline = time.monotonic() + (2 if in_save else rng.uniform(0, 0.15))
        while time.monotonic() < deadline and not (in_save and half_written(folder)):
            pass
        return None
    finally:
        process.kill()
        process.join()


def half_written(folder):
    return any(folder.rglob(".partial-*"))


def survive(kind, folder, rng, tally):
    """Runs the script again after each SIGKILL, every other one aimed at a save, until it ends."""
    while not (result := attempt(kind, folder, rng, in_save=tally["kills"] % 2 == 0)):
        tally.update(kills=1, in_saves=int(half_written(folder)))
    return result


def main(kills):
    expected = {kind: attempt(kind, None) for kind in runs.KINDS}
    rng, tally = random.Random(0), collections.Counter()
    for kind in itertools.cycle(runs.KINDS):
        if tally["kills"] >= kills:
            return tally["different"] > 0
        with tempfile.TemporaryDirectory() as folder:
            same = survive(kind, Path(folder), rng, tally) == expected[kind]
        tally.update(runs=1, different=int(not same))
        print(kind, dict(tally), flush=True)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 100))
