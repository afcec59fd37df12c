"""With `steps_per_execution="auto"`, how steps fall into calls changes nothing."""

import keras
import numpy as np
import pytest

from kerasx.ensemble import Ensemble
from tests.helpers import assert_same_logs, assert_same_weights, mlp, regression

pytestmark = pytest.mark.only("tensorflow", "jax", reason="runs single steps")
X, Y = regression(size=301)


def compiled(steps="auto", middle=list):
    ensemble = Ensemble([mlp(seed=seed, middle=middle()) for seed in range(2)])
    ensemble.compile("adam", "mse", steps_per_execution=steps)
    return ensemble


def test_a_callback_that_watches_batches_changes_no_bit():
    fit = {"batch_size": 2, "epochs": 2, "shuffle": False, "validation_data": (X, Y), "verbose": 0}
    many, single, seen = compiled(), compiled(), []
    watching = keras.callbacks.LambdaCallback(on_train_batch_end=lambda i, logs: seen.append(i))
    histories = many.fit(X, Y, **fit), single.fit(X, Y, **fit, callbacks=[watching])
    assert (many.steps_per_execution > 1, len(seen)) == (True, 302)
    assert_same_weights(many, single, 0)
    assert_same_logs(*(history.history for history in histories))
    seen.clear()
    watching = keras.callbacks.LambdaCallback(on_test_batch_end=lambda i, logs: seen.append(i))
    many.evaluate(X[:6], Y[:6], 2, verbose=0, callbacks=[watching])
    assert seen == [0, 1, 2]


def test_single_batches_and_generators_can_follow_a_fit_on_arrays():
    def stream():
        yield from ((X[:size], Y[:size]) for size in (4, 4, 7, 3))

    def run(ensemble):
        ensemble.fit(X[:20], Y[:20], 4, shuffle=False, verbose=0)
        found = [ensemble.train_on_batch(X[:5], Y[:5]), ensemble.test_on_batch(X[:5], Y[:5])]
        found.append(ensemble.evaluate(stream(), verbose=0))
        found += ensemble.fit(stream(), shuffle=False, verbose=0).history["loss"]
        return [*found, ensemble.optimizer.iterations.numpy()]

    np.testing.assert_allclose(run(compiled()), run(compiled(1)), rtol=1e-5)


@pytest.mark.only("jax", reason="TensorFlow loops outside of XLA")
def test_convolutions_stay_out_of_the_loop():
    layers = keras.layers
    ensemble = compiled(
        middle=lambda: [layers.Reshape((8, 1)), layers.Conv1D(1, 1), layers.Flatten()]
    )
    ensemble.fit(X[:8], Y[:8], 2, verbose=0)
    assert ensemble.steps_per_execution == 1


def test_large_batches_of_validation_count_in_the_steps_of_a_call():
    x, y = np.tile(X, (20, 1)), np.tile(Y, (20, 1))
    fit = {"validation_split": 0.9, "validation_batch_size": 2000, "shuffle": False, "verbose": 0}
    assert_same_logs(*(compiled(steps).fit(x, y, **fit).history for steps in ("auto", 1)))
