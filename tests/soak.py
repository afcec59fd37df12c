"""Kills training processes at random steps, and checks that each run still ends bit-identical.

python -m tests.soak [KILLS]
"""

import collections
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time

import fsspec
import keras

from tests import runs, s3


class Telling(keras.callbacks.Callback):
    def __init__(self, pipe):
        super().__init__()
        self.pipe = pipe

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        self.pipe.send((self.model.name, self.epoch, batch))


def _train(kind, folder, endpoint, pipe):
    with s3.connected(endpoint) if endpoint else contextlib.nullcontext():
        pipe.send(runs.run(kind, folder, [Telling(pipe)], every_steps=3))


def attempt(kind, folder, endpoint=None, kill=None):
    """Runs the script once. Returns its result, or None after a kill, and the steps that it made.

    `kill` is a signal, the number of steps to wait for, and the seconds to wait after those.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.runs"])
    pipe, theirs = context.Pipe()
    process = context.Process(target=_train, args=(kind, folder, endpoint, theirs))
    process.start()
    theirs.close()
    steps = []
    try:
        while not isinstance(message := pipe.recv(), dict):
            steps.append(message)
            if kill and len(steps) == kill[1]:
                time.sleep(kill[2])
                os.kill(process.pid, kill[0])
        return message, steps
    except EOFError:
        process.join()
        assert kill, "The script failed."
        assert process.exitcode in (-kill[0], 143), process.exitcode
        return None, steps
    finally:
        process.kill()
        process.join()


def half_written(folder):
    system, path = fsspec.url_to_fs(folder)
    system.invalidate_cache()
    return any(".partial-" in name for name in system.find(path))


def survive(kind, folder, endpoint, order, rng, tally, most_steps=16):
    """Runs the script again after each kill, until it ends. `order` is that of all its steps."""
    coming = None
    while True:
        number = (signal.SIGKILL, signal.SIGTERM)[tally["kills"] % 2]
        kill = number, rng.randint(4, most_steps), rng.uniform(0, 0.01)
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
                same = survive(kind, *place, expected[kind][1], rng, tally) == expected[kind][0]
            tally.update(runs=1, different=int(not same))
            print(kind, dict(tally), flush=True)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 100))
