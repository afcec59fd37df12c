"""Draws every schedule into docs/images/schedules.png."""

import io
from pathlib import Path

from matplotlib import pyplot
from PIL import Image

from kerasx import plots
from kerasx import schedules as s

COSINE = s.CosineAnnealingLR(1.0, T_max=800)
# For each schedule, its variants by label.
GALLERY = [
    {"": s.ExponentialLR(1.0, gamma=0.996)},
    {"": s.NaturalExpLR(1.0, gamma=0.002)},
    {"": s.InverseTimeLR(1.0, gamma=0.01)},
    {"": s.PolynomialLR(1.0, 400, power=2), "cycle": s.PolynomialLR(1.0, 400, cycle=True)},
    {"": s.LinearLR(1.0, total_steps=600)},
    {"": s.PiecewiseLR([300, 700], [0.5, 1.0, 0.1])},
    {"": s.MultiStepLR(1.0, [500, 800], gamma=0.3)},
    {"": s.StepLR(1.0, step_size=200, gamma=0.5)},
    {"": s.LinearWarmup(COSINE, 200, 0.0, 1.0)},
    {"": s.NoamLR(1, warmup_steps=100, learning_rate=10)},
    {"": s.WarmupDecay(1.0, total_steps=1000), "linear": s.WarmupDecay(1.0, 0.2, "linear", 1000)},
    {
        "": s.WarmupStableDecay(1.0, 100, 500, 400),
        "sqrt": s.WarmupStableDecay(1.0, 100, 500, 400, anneal_strategy="sqrt"),
    },
    {"": s.OneCycleLR(1.0, 1000), "three_phase": s.OneCycleLR(1.0, 1000, three_phase=True)},
    {"": COSINE},
    {"": s.CosineWarmRestartsLR(1.0, T_0=143, T_mult=2)},
    {"": s.CyclicLR(0.1, 1.0, 125), "triangular2": s.CyclicLR(0.1, 1.0, 125, mode="triangular2")},
    {"": s.LambdaLR(1.0, lambda step: 1 - (step / 1000) ** 4)},
    {"": s.PerEpoch(s.CosineAnnealingLR(1.0, T_max=10), 100)},
    {"": s.Shifted(COSINE, -200)},
    {"": s.Sequential([s.LinearLR(1.0, 200), 0.5, s.ExponentialLR(0.5, 0.99)], [300, 600])},
    {"": s.Product(s.CosineWarmRestartsLR(1.0, 250), s.ExponentialLR(1.0, 0.998))},
]


def draw(path: Path) -> None:
    figure, grid = pyplot.subplots(7, 3, figsize=(8, 11), sharex=True, sharey=True, layout="tight")
    for ax, variants in zip(grid.flat, GALLERY, strict=True):
        plots.plot_schedules(variants if len(variants) > 1 else variants[""], 1000, ax)
        ax.set_title(type(variants[""]).__name__, fontsize=11)
        ax.set(ylim=(-0.05, 1.35), yticks=[0, 0.5, 1])
        if len(variants) > 1:
            ax.legend(loc="upper right", frameon=False, borderaxespad=0, fontsize=9)
        ax.label_outer()
    drawn = io.BytesIO()
    figure.savefig(drawn, dpi=90)
    pyplot.close(figure)
    # A small palette makes the file a third of the size.
    Image.open(drawn).convert("RGB").quantize(32, Image.Quantize.FASTOCTREE).save(path)


if __name__ == "__main__":
    draw(Path(__file__).parent / "images" / "schedules.png")
