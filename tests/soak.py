"""Kills training jobs at random steps, and checks that each run still ends bit-identical.

A signal goes to all processes of a job, and the store fails now and then.

python -m tests.soak [KILLS]
"""

import collections
import contextlib
import functools
import itertools
import os
import random
import signal
import sys
import tempfile
import threading

import keras

from kerasx._util import _retries
from kerasx.runs import stores
from tests import runs, s3, signalled, warm
from tests.helpers import BACKEND

KINDS = (*runs.KINDS, "processes", *["DataLoader with workers"] * (BACKEND == "torch"))
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1)

# A signal that comes `delay` seconds after so many steps.
Kill = collections.namedtuple("Kill", ["signal", "steps", "delay"])


class Telling(keras.callbacks.Callback):
    """Reports each step, and sends its own process group the signal of `kill`."""

    def __init__(self, pipe, kill):
        super().__init__()
        self.pipe, self.kill, self.steps = pipe, kill, 0

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        self.pipe.send((self.model.name, self.epoch, batch))
        self.steps += 1
        if self.kill and self.steps == self.kill.steps:
            send = functools.partial(os.killpg, os.getpid(), self.kill.signal)
            if self.kill.delay:
                threading.Timer(self.kill.delay, send).start()
            else:
                send()


def _train(kind, folder, endpoint, kill, pipe):
    signalled.begin_job()
    _retries.PAUSES = (0.01,) * len(_retries.PAUSES)
    given = {}
    if kind not in runs.KINDS:
        kind, given = (
            "loader",
            {"loader": functools.partial(signalled.data, kind, signalled.Rows())},
        )
    with s3.connected(endpoint) if endpoint else contextlib.nullcontext():
        pipe.send(runs.run(kind, folder, [Telling(pipe, kill)], every_steps=3, **given))


def attempt(kind, folder, endpoint=None, kill=None):
    """Runs the script once. Returns its result, or None after a kill, and the steps it made."""
    pipe, theirs = warm.CONTEXT.Pipe()
    process = warm.CONTEXT.Process(target=_train, args=(kind, folder, endpoint, kill, theirs))
    process.start()
    theirs.close()
    steps = []
    try:
        while not isinstance(message := pipe.recv(), dict):
            steps.append(message)
        return message, steps
    except EOFError:
        process.join()
        assert kill, "The script failed."
        assert process.exitcode in (-kill.signal, 143), process.exitcode
        return None, steps
    finally:
        signalled.end_job(process)


def half_written(folder):
    names = [stores.at(f"{folder}/{part}").names() for part in ("", "member-0", "member-1")]
    return ".partial-" in repr(names)


def flaky(tally, share=0.03):
    """A `fault` for the store, which fails that share of all requests."""
    rng = random.Random(0)

    def fault(kind, path):
        if rng.random() < share:
            tally["store errors"] += 1
            return rng.choice(list(s3.STATUS))

    return fault


def survive(kind, folder, endpoint, order, rng, tally, most_delay=0.0):
    """Runs the script again after each kill, until it ends. `order` is that of all its steps."""
    coming = None
    while True:
        number = SIGNALS[tally["kills"] % len(SIGNALS)]
        kill = Kill(number, rng.randint(4, 16), rng.uniform(0, most_delay))
        result, steps = attempt(kind, folder, endpoint, kill)
        tally["lost despite notice"] += bool(coming and steps and steps[:1] != coming)
        if result:
            return result
        coming = order[order.index(steps[-1]) + 1 :][:1] if number != signal.SIGKILL else None
        tally.update(["kills", number.name, "on S3" if endpoint else "local"])
        tally["left half a save"] += half_written(folder)


def main(kills):
    expected = {kind: attempt(kind, None) for kind in KINDS}
    rng, tally = random.Random(0), collections.Counter()
    with s3.server(flaky(tally)) as endpoint:
        for remote, kind in itertools.cycle(itertools.product((False, True), KINDS)):
            if tally["kills"] >= kills:
                return tally["different"] + tally["lost despite notice"] > 0
            with tempfile.TemporaryDirectory() as folder:
                place = (f"s3://runs/{tally['runs']}", endpoint) if remote else (folder, None)
                # The delay lets a signal land inside a step or a save.
                found = survive(kind, *place, expected[kind][1], rng, tally, most_delay=0.01)
            tally.update(runs=1, different=int(found != expected[kind][0]))
            print(kind, dict(tally), flush=True)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 100))
