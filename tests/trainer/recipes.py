"""The trainers of the manual and the examples, as they have them, and their objectives in NumPy."""

import ast
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

from tests.helpers import mlp, seeded
from tests.trainer.by_hand import MOMENTUM, RATE, hidden, log_softmax, run, softplus

_ROOT = Path(__file__).parents[2]
_BLOCKS = re.findall(r"(?ms)^```python\n(.*?)^```", (_ROOT / "docs" / "trainer.md").read_text())
_CODE = ast.parse("\n".join([*_BLOCKS, (_ROOT / "examples" / "custom_trainers.py").read_text()]))
_KEPT = [n for n in _CODE.body if isinstance(n, ast.ClassDef | ast.Import | ast.ImportFrom)]
SOURCES = {node.name: node for node in _KEPT if isinstance(node, ast.ClassDef)}
CLASSES = {"__name__": __name__}
exec(compile(ast.Module(_KEPT, []), "recipes", "exec"), CLASSES)

_random = np.random.default_rng(0)
X, Y = _random.normal(size=(2, 13, 3)).astype("float32")
LABELS = _random.integers(0, 3, 13)


def net(seed, features=3, outputs=3, middle=list):
    return mlp(seed=seed, features=features, hidden=3, outputs=outputs, middle=middle())


def pix2pix(middle=list, cls="Pix2Pix"):
    pair = [keras.Input((3,)), keras.Input((3,))]
    critic = keras.Model(pair, net(2, 6, 1, middle)(layers.Concatenate()(pair)))
    return CLASSES[cls]({"generator": net(1, middle=middle), "critic": critic})


def pix2pix_by_hand(w, batch, noise, count):
    x, y = batch
    fake = run(w["generator"], x)
    on_real, on_fake = (run(w["critic"], np.hstack([x, z])) for z in (y, fake))
    return {
        "critic": np.mean(np.maximum(0, 1 - on_real) + np.maximum(0, 1 + on_fake)),
        "generator": 100 * np.abs(y - fake).mean() - on_fake.mean(),
    }


def cycle_gan(middle=list):
    generators = [net(seed, middle=middle) for seed in (1, 2)]
    critics = [net(seed, outputs=1, middle=middle) for seed in (3, 4)]
    return CLASSES["CycleGAN"]({"generators": generators, "critics": critics})


def cycle_gan_by_hand(w, batch, noise, count):
    critics = generators = 0
    for side, (own, other) in enumerate((batch, batch[::-1])):
        there, back = (w["generators"][4 * i :][:4] for i in (side, 1 - side))
        critic, fake = w["critics"][4 * side :][:4], run(there, other)
        critics += np.mean((run(critic, own) - 1) ** 2 + run(critic, fake) ** 2) / 2
        generators += np.mean((run(critic, fake) - 1) ** 2) / 2
        generators += np.mean(10 * abs(run(back, fake) - other) + 5 * abs(run(there, own) - own))
    return {"critics": critics, "generators": generators}


def vae_gan(middle=list):
    inputs = keras.Input((3,))
    features = layers.Dense(3, "tanh")(inputs)
    outputs = {"features": features, "logits": layers.Dense(1)(features)}
    networks = {"encoder": net(1, 3, 4, middle), "decoder": net(2, 2, 3, middle)}
    return CLASSES["VaeGan"](networks | {"critic": seeded(keras.Model(inputs, outputs), 3)}, seed=7)


def vae_gan_by_hand(w, x, noise, count):
    code = run(w["encoder"], x)
    mean, deviation = code[:, :2], np.exp(code[:, 2:] / 2)
    rebuilt = run(w["decoder"], mean + deviation * noise.normal(2))
    fakes = run(w["critic"], np.vstack([rebuilt, run(w["decoder"], noise.normal(2))]))
    kl = np.sum((mean**2 + deviation**2 - 1) / 2 - np.log(deviation)) / len(x)
    distance = np.sum((hidden(w["critic"], rebuilt) - hidden(w["critic"], x)) ** 2) / 2 / len(x)
    return {
        "encoder": kl + distance,
        "decoder": softplus(-fakes).mean() + distance / 10,
        "critic": softplus(-run(w["critic"], x)).mean() + softplus(fakes).mean(),
    }


def domain_adversarial(middle=list):
    networks = {"features": net(1, middle=middle), "classifier": net(2), "critic": net(3, 3, 1)}
    return CLASSES["DomainAdversarial"](networks, 10)


def domain_adversarial_by_hand(w, batch, noise, count):
    x, labels = batch
    source, target = run(w["features"], x["source"]), run(w["features"], x["target"])
    label = -log_softmax(run(w["classifier"], source))[range(len(labels)), labels].mean()
    domain = np.mean(softplus(-run(w["critic"], source)) + softplus(run(w["critic"], target)))
    strength = 2 / (1 + np.exp(-10 * count / 10)) - 1
    return {"features": label - strength * domain, "classifier": label, "critic": domain}


def distiller(middle=list):
    return CLASSES["Distiller"](net(1, middle=middle), [net(s, middle=middle) for s in (2, 3)], 3.0)


def distiller_by_hand(w, batch, noise, count):
    x, labels = batch
    opinion = np.mean([np.exp(log_softmax(run(w["teachers"][i:], x) / 3)) for i in (0, 4)], axis=0)
    logits = run(w["student"], x)
    soft = -np.sum(opinion * log_softmax(logits / 3)) / len(x)
    return {"student": 8.1 * soft - 0.1 * log_softmax(logits)[range(len(x)), labels].mean()}


def sgd():
    return keras.optimizers.SGD(RATE, momentum=MOMENTUM)


class Recipe(NamedTuple):
    make: Callable
    by_hand: Callable
    plan: list
    data: tuple

    def compiled(self, middle=list, optimizer=sgd, **settings):
        model = self.make(middle)
        model.compile({n: optimizer for entry in self.plan for n in entry}, self.plan, **settings)
        return model

    def batches(self, size):
        for start in range(0, len(X), size):
            rows = functools.partial(
                np.take, indices=range(start, min(start + size, len(X))), axis=0
            )
            parts = keras.tree.map_structure(rows, self.data)
            yield parts if len(parts) > 1 else parts[0], min(size, len(X) - start)


RECIPES = {
    "Pix2Pix": Recipe(pix2pix, pix2pix_by_hand, [("critic",), ("generator",)], (X, Y)),
    "CycleGAN": Recipe(cycle_gan, cycle_gan_by_hand, [("generators", "critics")], (X, Y)),
    "VaeGan": Recipe(vae_gan, vae_gan_by_hand, [("encoder", "decoder", "critic")], (X,)),
    "DomainAdversarial": Recipe(
        domain_adversarial,
        domain_adversarial_by_hand,
        [("features", "classifier", "critic")],
        ({"source": X, "target": Y + 1}, LABELS),
    ),
    "Distiller": Recipe(distiller, distiller_by_hand, [("student",)], (X, LABELS)),
}


def weights_of(model):
    """By network."""
    listed = {name: keras.tree.flatten([network]) for name, network in model.networks.items()}
    return {name: [w for m in models for w in m.get_weights()] for name, models in listed.items()}


def flat(weights):
    return [w for own in weights.values() for w in own]
