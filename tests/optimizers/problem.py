"""The problem on which optimizers are held to optax and to their authors' packages.

`python -m tests.optimizers.problem` writes the table anew, with those packages in float64. It needs
`pip install optax==0.2.9 prodigyopt==1.1.2 pytorch_optimizer==4.1.0`.
"""

import json
from pathlib import Path

import numpy as np

TABLE = Path(__file__).parents[1] / "reference" / "optimizers.json"
SHAPES = [(4, 4), (4,), (2, 2, 3, 3), ()]
MARKS = (1, 2, 7, 25, 100)
_random = np.random.default_rng(0)
START = [np.round(_random.normal(size=shape), 3) for shape in SHAPES]
START[1] *= 0  # As a bias begins.
TARGET = [_random.normal(size=shape) for shape in SHAPES]
NOISE = [[_random.normal(size=shape) for shape in SHAPES] for _ in range(MARKS[-1])]


def gradients(weights, step):
    """They depend on the weights, so that an error feeds back."""
    parts = zip(weights, TARGET, NOISE[step], strict=True)
    grads = [np.asarray(np.tanh(w - target) + 0.3 * noise) for w, target, noise in parts]
    grads[0][step % 4] *= step == 0 or step % 3 == 0  # A row that is not used.
    return grads


def run(update):
    """The weights at the marks, where `update(grads)` makes a step and returns the weights."""
    weights, found = START, []
    for step in range(MARKS[-1]):
        weights = update(gradients(weights, step))
        if step + 1 in MARKS:
            found.append(np.concatenate([np.ravel(w) for w in weights]))
    return np.array(found)


def warm(step):
    return step / (step + 10)


def with_optax(transform):
    import optax
    from jax.numpy import asarray

    start = list(map(asarray, START))
    now = [start, transform.init(start)]

    def update(grads):
        changes, now[1] = transform.update(list(map(asarray, grads)), now[1], now[0])
        now[0] = optax.apply_updates(now[0], changes)
        return list(map(np.array, now[0]))

    return run(update)


def with_torch(make, schedule=None, sparse=False, dtype=float):
    import torch

    weights = [torch.tensor(np.array(w, dtype, ndmin=1), requires_grad=True) for w in START]
    optimizer, steps = make(weights), iter(range(MARKS[-1]))

    def update(grads):
        for weight, grad in zip(weights, grads, strict=True):
            grad = torch.tensor(np.array(grad, dtype, ndmin=1))
            weight.grad = grad.to_sparse(1) if sparse else grad
        if schedule:
            optimizer.param_groups[0]["lr"] = schedule(next(steps))
        optimizer.step()
        return [w.detach().numpy().reshape(s).copy() for w, s in zip(weights, SHAPES, strict=True)]

    return run(update)


def references():
    import jax
    import optax
    import torch
    from prodigyopt import Prodigy
    from pytorch_optimizer import SOAP

    jax.config.update("jax_enable_x64", True)
    decayed = optax.add_decayed_weights(-0.01 * 0.1)
    of_optax = {
        "RAdam": optax.radam(0.01),
        "RAdam, changed": optax.chain(optax.radam(0.01, 0.8, 0.9, 1e-3, threshold=6), decayed),
        "AdaBelief": optax.adabelief(0.01),
        "AdaBelief, changed": optax.adabelief(warm, 0.8, 0.9, 1e-3, 1e-2, weight_decay=0.1),
        "Yogi": optax.yogi(0.01),
        "Yogi, changed": optax.chain(optax.yogi(0.01, 0.8, 0.9, 1e-2), decayed),
        "NovoGrad": optax.novograd(0.01),
        "NovoGrad, changed": optax.novograd(0.01, 0.8, 0.9, 1e-2, weight_decay=0.1),
        "LARS": optax.lars(1.0),
        "LARS, changed": optax.lars(
            warm, 0.1, [True, False, True, True], 0.01, 0.1, [True, False, True, True], 0.8, True
        ),
        "AdaptiveClipping": optax.chain(optax.adaptive_grad_clip(0.5, 0.1), optax.sgd(0.05, 0.5)),
    }
    changed = {"betas": (0.8, 0.99), "beta3": 0.9, "d0": 1e-4, "d_coef": 0.5, "growth_rate": 1.5}
    changed |= {"use_bias_correction": True, "safeguard_warmup": True, "weight_decay": 0.1}
    return {name: with_optax(transform) for name, transform in of_optax.items()} | {
        "LazyAdam": with_torch(lambda w: torch.optim.SparseAdam(w, 0.01, eps=1e-7), sparse=True),
        # Its first steps are a few bits of a float32 weight, and their rounding decides its rate.
        "Prodigy": with_torch(Prodigy, dtype="float32"),
        "Prodigy, warm-up": with_torch(Prodigy, warm, dtype="float32"),
        "Prodigy, changed": with_torch(lambda w: Prodigy(w, **changed), warm),
        "SOAP": with_torch(lambda w: SOAP(w, 0.01, weight_decay=0)),
        "SOAP, changed": with_torch(
            lambda w: SOAP(w, 0.01, (0.8, 0.9), None, 0, 3, max_precondition_dim=3, eps=1e-3)
        ),
    }


if __name__ == "__main__":
    rows = [
        f'"{name}": {json.dumps(np.float64(x).round(6).tolist())}'
        for name, x in references().items()
    ]
    TABLE.write_text("{" + ",\n".join(rows) + "}\n")
