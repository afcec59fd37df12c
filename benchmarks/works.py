"""What is raced. Ratios are taken against the first contender of each work."""

import importlib.util
from functools import partial
from typing import Any

import kerasx
from benchmarks import (
    control,
    cycle_gan,
    language_model,
    networks,
    optimizers,
    with_jax,
    with_keras,
    with_torch,
)
from benchmarks.race import Contender, Placed
from benchmarks.with_keras import TUNED

Work = dict[str, Contender | Placed]
MAIN = (
    *("small_jax", "small_tensorflow", "small_torch", "large_jax", "large_tensorflow"),
    *("large_torch", "conv_jax", "conv_tensorflow", "conv_torch", "language_model_jax"),
    *("language_model_tensorflow", "language_model_torch", "members_jax", "members_tensorflow"),
    "members_torch",
    *("small_ensemble", "ensemble", "gan", "conv_ensemble", "conv_gan", "cycle_gan", "resume"),
)
BACKENDS = {"TensorFlow": "tensorflow", "JAX": "jax", "torch": "torch"}
CLASSIFIER, SMALL = (784, 256, 128, 10), (64, 64, 64, 10)
GAN = (64, 256, 512, 784), (784, 256, 128, 1)


def works(scale: float) -> dict[str, Work]:
    """Every work by name, with `scale` times the usual steps in a round."""

    def size(network: Any, batch: int, steps: int) -> dict[str, Any]:
        return {"network": network, "batch": batch, "steps": max(round(steps * scale), 1)}

    one = partial(with_keras.classifier, **size(CLASSIFIER, 128, 450))
    small, large = size(SMALL, 32, 640), size(CLASSIFIER, 128, 100)
    members = partial(with_keras.ensemble, **small, members=10)
    text = partial(language_model.race, steps=size(None, 32, 100)["steps"])
    conv = partial(with_keras.classifier, **size(networks.conv_classifier, 64, 150))
    found = {
        **_control("small", size(SMALL, 32, 1600)),
        **_control("large", size(CLASSIFIER, 128, 400)),
        **_control("conv", size(networks.conv_classifier, 64, 400)),
        **{
            f"language_model_{own}": {
                "kerasx": Placed(partial(text, control=True), own),
                "bare fit": Placed(text, own),
                "long run": Placed(partial(text, long_run=True), own),
            }
            for own in BACKENDS.values()
        },
        "members_torch": _variants(
            "torch", partial(with_keras.classifier, **size(SMALL, 32, 100), fits=10), "stock fits"
        )
        | {"kerasx": Placed(partial(members, **size(SMALL, 32, 100)), "torch")},
        "members_tensorflow": _variants(
            "tensorflow", members, Dropout={"dropout": 0.1}, average={"average": True}
        ),
        "members_jax": _variants(
            "jax", members, Resume={"every_steps": 100}, average={"average": True}
        ),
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
        "ensemble": _ensemble(large, 5),
        "small_ensemble": _ensemble(small, 10),
        "torch_compile": _torch_compile(small, 10),
        "gan": _gan(size(GAN, 128, 64)),
        "conv_classifier": {
            "kerasx.Model": partial(conv, cls=kerasx.Model),
            "kerasx.Model, control": partial(conv, cls=kerasx.Model, control=True),
            "keras.Model": conv,
        },
        "conv_ensemble": _ensemble(size(networks.conv_classifier, 64, 64), 3),
        "conv_gan": _gan(size((networks.conv_generator, networks.conv_discriminator), 64, 32)),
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
        "diagnose": {
            "long run": partial(text, long_run=True),
            "long run, Diagnose": partial(text, long_run=True, diagnose=True),
        },
        "diagnose_small": {"bare fit": one, "Diagnose": partial(one, diagnose=True)},
        "growth_members": {
            f"{n} members, {name}": Placed(
                partial(with_keras.ensemble, **size(SMALL, 32, 320), members=n), BACKENDS[name]
            )
            for name in ("TensorFlow", "JAX")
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


def _across(name: str, contender: Contender, backends: Any = BACKENDS) -> Work:
    return {f"{name}, {own}": Placed(contender, BACKENDS[own]) for own in backends}


def _variants(backend: str, contender: Contender, name: str = "plain", **changes: Any) -> Work:
    others = {row: partial(contender, **own) for row, own in changes.items()}
    return {row: Placed(own, backend) for row, own in ({name: contender} | others).items()}


def _control(name: str, size: dict[str, Any]) -> dict[str, Work]:
    """The README's script on each backend, and the same `fit` without kerasx."""
    ours, bare = partial(control.controlled, **size), partial(control.bare, **size)
    works = {}
    for backend in BACKENDS.values():
        work = {"kerasx": ours, "kerasx, every 100 steps": partial(ours, every_steps=100)}
        work["bare fit"] = bare
        if backend != "torch" and not callable(size["network"]):
            work["kerasx, arrays"] = partial(ours, arrays=True)
            work["50 steps a call"] = partial(bare, steps_per_execution=50)
            if backend == "jax":
                work["optax"] = partial(with_jax.controlled, **size)
            else:
                work["tuned"] = partial(bare, **TUNED)
        works[f"{name}_{backend}"] = {row: Placed(own, backend) for row, own in work.items()}
    return works


def _against_stock(ours: partial, stock: partial, name: str) -> Work:
    """On torch "tuned" would mean `torch.compile`, which has a work of its own."""
    fewer = {"steps": min(ours.keywords["steps"], 100)}  # Its steps are slow.
    return {
        **_across("kerasx", ours, ["JAX", "TensorFlow"]),
        **_across("kerasx", partial(ours, **fewer), ["torch"]),
        **_across(f"{name}, tuned", partial(stock, **TUNED), ["JAX", "TensorFlow"]),
        **_across(name, stock, ["TensorFlow"]),
        **_across(name, partial(stock, **fewer), ["torch"]),
    }


def _limit(flops: int) -> Work:
    return _across("matmul limit", partial(with_keras.limit, flops=flops), ["JAX", "TensorFlow"])


def _ensemble(size: dict[str, Any], members: int) -> Work:
    stock = partial(with_keras.classifier, **size, fits=members)
    ours = partial(with_keras.ensemble, **size, members=members)
    if callable(size["network"]):
        traced = ["TensorFlow", "JAX"]
        return _across("kerasx", ours, traced) | _across("stock fits", stock, traced)
    return {
        **_against_stock(ours, stock, "stock fits"),
        **_across("kerasx, own orders", partial(ours, own_order=True), ["JAX", "TensorFlow"]),
        "plain JAX": Placed(partial(with_jax.ensemble, **size, members=members), "jax"),
        "PyTorch vmap": Placed(partial(with_torch.ensemble, **size, members=members), "torch"),
        **_limit(members * size["batch"] * networks.classifier_flops(size["network"])),
    }


def _torch_compile(size: dict[str, Any], members: int) -> Work:
    size = size | {"steps": max(size["steps"] // 10, 1)}
    stock = partial(with_keras.classifier, **size, fits=members)
    ours = partial(with_keras.ensemble, **size, members=members)
    work = {"kerasx": ours, "stock fits": stock}
    work |= {f"{name}, compiled": partial(own, jit_compile=True) for name, own in work.items()}
    return {name: Placed(contender, "torch") for name, contender in work.items()}


def _gan(size: dict[str, Any]) -> Work:
    pair = size.pop("network")
    ours = partial(with_keras.gan, pair=pair, **size)
    recipe = partial(ours, recipe=True)
    if callable(pair[0]):
        traced, shared = ["TensorFlow", "JAX"], partial(ours, alternation="simultaneous")
        work = {"kerasx": ours, "kerasx, simultaneous": shared, "recipe": recipe}
        return {k: v for name, own in work.items() for k, v in _across(name, own, traced).items()}
    return {
        **_against_stock(ours, recipe, "recipe"),
        "plain JAX": Placed(partial(with_jax.gan, pair=pair, **size), "jax"),
        "PyTorch": Placed(partial(with_torch.gan, pair=pair, **size), "torch"),
        **_limit(size["batch"] * networks.gan_flops(*pair)),
    }


def _cycle_gan(size: dict[str, Any]) -> Work:
    ours = partial(cycle_gan.race, batch=size["batch"], steps=size["steps"])
    recipe = partial(ours, recipe=True)
    return {"kerasx": Placed(ours, "tensorflow"), "recipe": Placed(recipe, "tensorflow")}


def _growth(size: Any, unit: str, by_size: dict[Any, Any]) -> Work:
    return {
        f"{n} {unit}": partial(with_keras.classifier, **size(network, 128, 100), control=True)
        for n, network in by_size.items()
    }


def _available(work: Work) -> Work:
    return {
        name: own
        for name, own in work.items()
        if not isinstance(own, Placed) or importlib.util.find_spec(own.backend)
    }
