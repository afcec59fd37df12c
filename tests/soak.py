"""Kills training processes at random steps, and checks that each run still ends bit-identical.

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

import fsspec
import keras

from tests import quick, runs, s3, warm

# A signal that comes `delay` seconds after so many steps.
Kill = collections.namedtuple("Kill", ["signal", "steps", "delay"])


class Telling(keras.callbacks.Callback):
    """Reports each step, and sends its own process the signal of `kill`."""

    def __init__(self, pipe, kill):
        super().__init__()
        self.pipe, self.kill, self.steps = pipe, kill, 0

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        self.pipe.send((self.model.name, self.epoch, batch))
        self.steps += 1
        if self.kill and self.steps == self.kill.steps:
            send = functools.partial(os.kill, os.getpid(), self.kill.signal)
            if self.kill.delay:
                threading.Timer(self.kill.delay, send).start()
            else:
                send()


def _train(kind, folder, endpoint, kill, pipe):
    quick.speed_up_tracing()
    with s3.connected(endpoint) if endpoint else contextlib.nullcontext():
        pipe.send(runs.run(kind, folder, [Telling(pipe, kill)], every_steps=3))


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
        process.kill()
        process.join()


def half_written(folder):
    system, path = fsspec.url_to_fs(folder)
    system.invalidate_cache()
    return any(".partial-" in name for name in system.find(path))


def survive(kind, folder, endpoint, order, rng, tally, most_delay=0.0):
    """Runs the script again after each kill, until it ends. `order` is that of all its steps."""
    coming = None
    while True:
        number = (signal.SIGKILL, signal.SIGTERM)[tally["kills"] % 2]
        kill = Kill(number, rng.randint(4, 16), rng.uniform(0, most_delay))
        result, steps = attempt(kind, folder, endpoint, kill)
        tally["lost to SIGTERM"] += bool(coming and steps and steps[:1] != coming)
        if result:
            return result
        coming = order[order.index(steps[-1]) + 1 :][:1] if number == signal.SIGTERM else None
        tally.update(["kills", number.name, "on S3" if endpoint else "local"])
        tally["left half a save"] += half_written(folder)


def main(kills):
    expected = {kind: attempt(kind, None) for kind in runs.KINDS}
    rng, tally = random.Random(0), collections.Counter()
    with s3.server() as endpoint:
        for remote, kind in itertools.cycle(itertools.product((False, True), runs.KINDS)):
            if tally["kills"] >= kills:
                return tally["different"] + tally["lost to SIGTERM"] > 0
            with tempfile.TemporaryDirectory() as folder:
                place = (f"s3://runs/{tally['runs']}", endpoint) if remote else (folder, None)
                # The delay lets a signal land inside a step or a save.
                found = survive(kind, *place, expected[kind][1], rng, tally, most_delay=0.01)
            tally.update(runs=1, different=int(found != expected[kind][0]))
            print(kind, dict(tally), flush=True)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 100))
