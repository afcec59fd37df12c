"""What is raced. Ratios are taken against the first contender of each work."""

import importlib.util
from functools import partial
from typing import Any

import keras

import kerasx
from benchmarks import cycle_gan, networks, optimizers, with_keras, with_torch
from benchmarks.race import Contender
from benchmarks.with_keras import TUNED

Work = dict[str, Contender]
CLASSIFIER, SMALL = (784, 256, 128, 10), (64, 64, 64, 10)
GAN = (64, 256, 512, 784), (784, 256, 128, 1)


def works(scale: float) -> dict[str, Work]:
    """Every work by name, with `scale` times the usual steps in a round."""

    def size(network: Any, batch: int, steps: int) -> dict[str, Any]:
        return {"network": network, "batch": batch, "steps": max(round(steps * scale), 1)}

    one = partial(with_keras.classifier, **size(CLASSIFIER, 128, 450))
    torch = partial(with_torch.classifier, **size(CLASSIFIER, 128, 450))
    conv = partial(with_keras.classifier, **size(networks.conv_classifier, 64, 150))
    found = {
        "control": {
            "kerasx control": partial(one, control=True),
            "bare fit": one,
            "use_ema alone": partial(one, use_ema=True),
        },
        "control_tuned": {
            "kerasx control, tuned": partial(one, control=True, **TUNED),
            "bare fit, tuned": partial(one, **TUNED),
            "PyTorch control": partial(torch, control=True),
            "PyTorch bare": partial(torch, control=False),
        },
        "model": {
            "kerasx.Model": partial(one, cls=kerasx.Model),
            "kerasx.Model, control": partial(one, cls=kerasx.Model, control=True),
            "keras.Model": one,
        },
        "model_tuned": {
            "kerasx.Model, tuned": partial(one, cls=kerasx.Model, **TUNED),
            "kerasx.Model, control, tuned": partial(one, cls=kerasx.Model, control=True, **TUNED),
            "keras.Model, tuned": partial(one, **TUNED),
        },
        "batches": {"kerasx.data.batches": partial(one, batches=True), "arrays": one},
        **optimizers.works(partial(with_keras.classifier, **size(CLASSIFIER, 128, 150)), scale),
        "ensemble": _ensemble(size(CLASSIFIER, 128, 200), 5),
        "small_ensemble": _ensemble(size(SMALL, 32, 1000), 10),
        "gan": _gan(size(GAN, 128, 100)),
        "conv_classifier": {
            "kerasx.Model": partial(conv, cls=kerasx.Model),
            "kerasx.Model, control": partial(conv, cls=kerasx.Model, control=True),
            "keras.Model": conv,
        },
        "conv_ensemble": _ensemble(size(networks.conv_classifier, 64, 100), 3),
        "conv_gan": _gan(size((networks.conv_generator, networks.conv_discriminator), 64, 50)),
        "cycle_gan": _cycle_gan(size(None, 8, 20)),
        "resume": {
            name: partial(with_keras.saving, how=how, width=round(5000 * scale**0.5))
            for name, how in (("Resume", "resume"), ("save_weights", "stock"), ("none", "nothing"))
        },
        "rollback": {"bare fit": one, "Rollback": partial(one, rollback=True)},
        "rollback_tuned": {
            "bare fit, tuned": partial(one, **TUNED),
            "Rollback, tuned": partial(one, rollback=True, **TUNED),
        },
        "growth_members": {
            f"{n} members": partial(with_keras.ensemble, **size(SMALL, 32, 320), members=n)
            for n in (5, 50)
        },
        "growth_epochs": {
            f"{n} epochs": partial(with_keras.many_fits, **size(SMALL, 32, 50), epochs=n)
            for n in (5, 50)
        },
        "growth_layers": _growth(size, "layers", {3: SMALL, 30: (64,) * 30 + (10,)}),
        "growth_parameters": _growth(
            size, "weights", {"0.2M": (784, 256, 10), "2M": (784, 2560, 10)}
        ),
    }
    return {name: _available(work) for name, work in found.items()}


def _ensemble(size: dict[str, Any], members: int) -> Work:
    stock = partial(with_keras.classifier, **size, fits=members)
    ours = partial(with_keras.ensemble, **size, members=members)
    work: Work = {"kerasx": ours, "own orders": partial(ours, own_order=True), "stock fits": stock}
    if callable(size["network"]):
        return work
    flops = members * size["batch"] * networks.classifier_flops(size["network"])
    return work | {
        "stock fits, tuned": partial(stock, **TUNED),
        "PyTorch vmap": partial(with_torch.ensemble, **size, members=members),
        "matmul limit": partial(with_keras.limit, flops=flops),
    }


def _gan(size: dict[str, Any]) -> Work:
    pair = size.pop("network")
    ours = partial(with_keras.gan, pair=pair, **size)
    work = {"kerasx": ours, "recipe": partial(ours, recipe=True)}
    if callable(pair[0]):
        return work
    return work | {
        "recipe, tuned": partial(ours, recipe=True, **TUNED),
        "PyTorch": partial(with_torch.gan, pair=pair, **size),
        "matmul limit": partial(with_keras.limit, flops=size["batch"] * networks.gan_flops(*pair)),
    }


def _cycle_gan(size: dict[str, Any]) -> Work:
    ours = partial(cycle_gan.race, batch=size["batch"], steps=size["steps"])
    recipe = partial(ours, recipe=True)
    return {"kerasx": ours, "recipe": recipe}


def _growth(size: Any, unit: str, by_size: dict[Any, Any]) -> Work:
    return {
        f"{n} {unit}": partial(with_keras.classifier, **size(network, 128, 100), control=True)
        for n, network in by_size.items()
    }


def _available(work: Work) -> Work:
    missing = [] if importlib.util.find_spec("torch") else ["PyTorch"]
    missing += [] if keras.backend.backend() == "tensorflow" else ["recipe"]
    return {name: run for name, run in work.items() if not name.startswith(tuple(missing))}
