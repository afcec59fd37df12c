"""Runs the demo with five seeds, prints its accuracies, and draws docs/images/demo.png."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib import pyplot

DOCS = Path(__file__).resolve().parent
EXAMPLES = DOCS.parent / "examples"
SEEDS = range(5)


def run(seed: int) -> tuple[list[float], np.ndarray]:
    """Returns the test accuracies of the raw and the averaged weights, and the history."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--flagfile={EXAMPLES}/demo.cfg", f"--seed={seed}", f"--output_dir={folder}"]
        command = [sys.executable, str(EXAMPLES / "train_classifier.py"), *flags]
        printed = subprocess.check_output(command, text=True)
        history = np.genfromtxt(Path(folder, "history.csv"), delimiter=",", names=True)
    (scores,) = re.findall(r"last weights: (\S+), averaged weights: (\S+)", printed)
    return [float(score) for score in scores], history


def draw(histories: list[np.ndarray]) -> None:
    averaged, raw = (
        100 * np.mean([history[name] for history in histories], axis=0)
        for name in ("val_accuracy", "val_raw_accuracy")
    )
    epochs, is_averaged = np.arange(1, len(raw) + 1), np.isfinite(raw)
    figure, ax = pyplot.subplots(figsize=(6.4, 3), layout="tight")
    ax.plot(epochs, np.where(is_averaged, raw, averaged), ".-", color="0.55", label="plain fit")
    ax.plot(epochs[is_averaged], averaged[is_averaged], ".-", label="with PolyakAveraging")
    ax.set(xlabel="epoch", ylabel="validation accuracy, %", xticks=epochs[::2], ylim=(84, 98))
    ax.set_title(f"Digits with noisy labels, mean of {len(histories)} seeds", fontsize=11)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="lower right", frameon=False, ncols=2)
    figure.savefig(DOCS / "images" / "demo.png", dpi=100)


if __name__ == "__main__":
    scores, histories = zip(*map(run, SEEDS), strict=True)
    print("last weights: {:.1%}, averaged weights: {:.1%}".format(*np.mean(scores, axis=0)))
    draw(list(histories))
