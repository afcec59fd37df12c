"""Races kerasx against its peers, and prints a Markdown table for each work.

python -m benchmarks --works=small_jax,gan --rounds=9
"""

import dataclasses
import os
import platform
import statistics

from absl import app, flags

from benchmarks.race import Placed, Result, race

WORKS = flags.DEFINE_list("works", None, "Which to run. By default those of docs/performance.md.")
ROWS = flags.DEFINE_multi_string("row", None, "A contender to run, by its name. By default all.")
ROUNDS = flags.DEFINE_integer("rounds", 11, "How many timed rounds each contender gets.", 2)
SCALE = flags.DEFINE_float("scale", 1.0, "Shortens or lengthens the rounds.", 1e-3)
AGAINST = flags.DEFINE_string("against", None, "Another checkout, to race each first row against.")
BACKEND = flags.DEFINE_enum(
    "backend", "tensorflow", ["tensorflow", "jax", "torch"], "For the rows that name none."
)


def table(name: str, results: dict[str, Result]) -> str:
    first, base = next(iter(results.items()))
    rows = [
        f"| {name} | ms a step | quartiles | time over '{first}' | quartiles | start s | MB |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for contender, result in results.items():
        quartiles = statistics.quantiles(result.steps, method="inclusive")
        low, middle, high = (1000 * seconds for seconds in quartiles)
        least, ratio, most = result.ratios(base)
        rows.append(
            f"| {contender} | {middle:.3f} | {low:.3f} to {high:.3f} | {ratio:.2f} | "
            f"{least:.2f} to {most:.2f} | {result.compile_time:.1f} | {result.memory / 2**20:.0f} |"
        )
    return "\n".join(rows)


def main(argv: list[str]) -> None:
    os.environ["KERAS_BACKEND"] = BACKEND.value
    import keras  # Only now, since importing it fixes the backend.

    from benchmarks.works import MAIN, works

    known = works(SCALE.value)
    if unknown := [*argv[1:], *(set(WORKS.value or ()) - set(known))]:
        raise app.UsageError(f"--works must be from {', '.join(known)}. Received: {unknown}")
    if AGAINST.value and not os.path.isdir(os.path.join(AGAINST.value, "kerasx")):
        raise app.UsageError(f"--against must be a checkout of kerasx. Received: {AGAINST.value}")
    print(f"Keras {keras.__version__} on {BACKEND.value}, {os.cpu_count()} x {platform.machine()}")
    for name in WORKS.value or MAIN:
        work = {row: own for row, own in known[name].items() if row in (ROWS.value or [row])}
        if not work:
            raise app.UsageError(f"--row must be from {list(known[name])}. Received: {ROWS.value}")
        if AGAINST.value:
            first, given = next(iter(work.items()))
            placed = given if isinstance(given, Placed) else Placed(given)
            work = {first: given, "other": dataclasses.replace(placed, checkout=AGAINST.value)}
        print(f"\n{table(name, race(work, ROUNDS.value))}", flush=True)


if __name__ == "__main__":
    app.run(main)
