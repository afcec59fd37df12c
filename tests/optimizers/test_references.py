import json

import keras
import numpy as np
import pytest
from keras import ops

from kerasx.optimizers import (
    LARS,
    SOAP,
    AdaBelief,
    AdaptiveClipping,
    LazyAdam,
    NovoGrad,
    Prodigy,
    RAdam,
    Yogi,
)
from tests.helpers import values
from tests.optimizers import problem

TABLE = json.loads(problem.TABLE.read_text())


class Warm(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return problem.warm(ops.cast(step, "float32"))


def lars():
    optimizer = LARS(
        Warm(),
        0.8,
        True,
        trust_coefficient=0.01,
        epsilon=0.1,
        exclude_from_trust=["w1"],
        weight_decay=0.1,
    )
    optimizer.exclude_from_weight_decay(var_names=["w1"])
    return optimizer


CASES = {
    "RAdam": lambda: RAdam(0.01),
    "RAdam, changed": lambda: RAdam(0.01, 0.8, 0.9, 1e-3, threshold=6, weight_decay=0.1),
    "AdaBelief": lambda: AdaBelief(0.01),
    "AdaBelief, changed": lambda: AdaBelief(Warm(), 0.8, 0.9, 1e-3, 1e-2, weight_decay=0.1),
    "Yogi": Yogi,
    "Yogi, changed": lambda: Yogi(0.01, 0.8, 0.9, 1e-2, weight_decay=0.1),
    "NovoGrad": NovoGrad,
    "NovoGrad, changed": lambda: NovoGrad(0.01, 0.8, 0.9, 1e-2, weight_decay=0.1),
    "LARS": LARS,
    "LARS, changed": lars,
    "AdaptiveClipping": lambda: AdaptiveClipping(keras.optimizers.SGD(0.05, 0.5), 0.5, 0.1),
    "LazyAdam": lambda: LazyAdam(0.01, tables=["w0"]),
    "Prodigy": Prodigy,
    "Prodigy, warm-up": lambda: Prodigy(Warm()),
    "Prodigy, changed": lambda: Prodigy(
        *(Warm(), 0.8, 0.99),
        beta_3=0.9,
        d0=1e-4,
        d_coef=0.5,
        growth_rate=1.5,
        use_bias_correction=True,
        safeguard_warmup=True,
        weight_decay=0.1,
    ),
    "SOAP": lambda: SOAP(0.01),
    "SOAP, changed": lambda: SOAP(0.01, 0.8, 0.9, 1e-3, precondition_every=3, max_side=3),
}


class Problem(keras.Model):
    """Its gradients are its inputs, so that the compiled step of Keras makes the updates."""

    def __init__(self):
        super().__init__()
        self.parts = [
            self.add_weight(start.shape, keras.initializers.Constant(start), name=f"w{index}")
            for index, start in enumerate(problem.START)
        ]
        self.built = True

    def call(self, grads):
        return sum(ops.sum(g[0] * w) for g, w in zip(grads, self.parts, strict=True))[None]


def test_the_table_has_a_row_for_each_case():
    assert list(TABLE) == list(CASES)


@pytest.mark.parametrize("name", CASES)
def test_a_hundred_steps_match_the_reference(name):
    model = Problem()
    model.compile(CASES[name](), lambda _, total: total)

    def update(grads):
        model.train_on_batch([g[None].astype("float32") for g in grads], np.zeros(1))
        return values(model.parts)

    found = problem.run(update)
    np.testing.assert_allclose(found, TABLE[name], atol=1e-4)
    assert np.abs(found[-1] - found[0]).max() > 0.1
