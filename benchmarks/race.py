"""Runs contenders in turns, each in a process of its own, so that noise falls on all alike."""

import dataclasses
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from unittest import mock


class Clock:
    """A contender's side of a race. All time from one `tick` to the next is a round."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._started = pipe, 0.0

    def start(self, steps: float, fits: int = 1) -> None:
        """Call it once the data is made. A round is `steps` steps of one of `fits` equal fits."""
        self._steps, self._fits, self._memory = steps, fits, _peak_memory()

    def tick(self) -> None:
        """Ends a round, and waits for the next turn. After the last, it exits."""
        if self._started:
            seconds = self._fits * (time.perf_counter() - self._started)
            self._pipe.send((seconds, self._steps, _peak_memory() - self._memory))
        if not self._pipe.recv():
            sys.exit()
        self._started = time.perf_counter()


Contender = Callable[[Clock], None]


@dataclasses.dataclass
class Result:
    """Seconds a step in each round, seconds lost to the first round, and peak bytes added."""

    steps: list[float]
    compile_time: float
    memory: int

    def ratios(self, other: "Result") -> list[float]:
        """The quartiles of this one's time over the other's in the same round."""
        pairs = zip(self.steps, other.steps, strict=True)
        return statistics.quantiles([a / b for a, b in pairs], method="inclusive")


def race(
    contenders: Mapping[str, Contender], rounds: int, checkouts: Mapping[str, str] | None = None
) -> dict[str, Result]:
    """Times `rounds` rounds of each contender, after one that compiles.

    `checkouts` gives, for some contenders, the folder from which to import another kerasx.
    """
    context = multiprocessing.get_context("spawn" if checkouts else "forkserver")
    context.set_forkserver_preload(["kerasx"])
    pipes, processes, reports = {}, [], {name: [] for name in contenders}
    try:
        for name, contender in contenders.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=contender, args=(Clock(theirs),)))
            first = [checkouts[name]] if checkouts and name in checkouts else []
            with mock.patch.object(sys, "path", [*first, *sys.path]):  # A new process takes it on.
                processes[-1].start()
            theirs.close()  # So that a crash is an EOFError here, not a hang.
            pipes[name].send(True)
            reports[name].append(pipes[name].recv())
        for index in range(rounds):
            for name in list(pipes)[:: -1 if index % 2 else 1]:
                time.sleep(0.05)  # The last one's threads spin for a moment before they sleep.
                pipes[name].send(True)
                reports[name].append(pipes[name].recv())
        for pipe, process in zip(pipes.values(), processes, strict=True):
            pipe.send(False)
            process.join(30)
    finally:
        for process in processes:
            process.kill()
            process.join()
    results = {}
    for name, (first, *rest) in reports.items():
        usual = statistics.median(seconds for seconds, _, _ in rest)
        each = [seconds / steps for seconds, steps, _ in rest]
        results[name] = Result(each, max(first[0] - usual, 0), rest[-1][2])
    return results


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
