"""kerasx inside tuners, trackers and exporters gives what it gives in a plain `fit`."""

import keras
import numpy as np
import pytest

import kerasx
from kerasx import callbacks, schedules
from tests import warm
from tests.helpers import mlp, regression

X, Y = regression(48, outputs=1)
FIT = {"batch_size": 16, "epochs": 2, "shuffle": False, "verbose": 0}
RATES = [0.01, 0.1]


def build(rate):
    (model := mlp(outputs=1, seed=0)).compile(keras.optimizers.SGD(rate), "mse")
    return model


def score(rate, *listed, **changes):
    listed = [callbacks.PolyakAveraging(), *listed]
    history = build(rate).fit(X, Y, validation_data=(X, Y), callbacks=listed, **FIT | changes)
    return history.history["val_loss"][-1]


@pytest.fixture(scope="module")
def expected():
    return [pytest.approx(score(rate), rel=1e-5) for rate in RATES]


def test_a_loop_over_settings_in_one_folder_is_stopped(tmp_path):
    first = score(0.01, callbacks.Resume(tmp_path))
    with pytest.raises(ValueError, match=r"was 0\.01 and is 0\.02.*a folder of its own"):
        score(0.02, callbacks.Resume(tmp_path))
    assert score(0.01, callbacks.Resume(tmp_path)) == first


def test_optuna(expected, tmp_path):
    import optuna

    def search(folder):
        def objective(trial):
            rate = trial.suggest_categorical("rate", RATES)
            return score(rate, callbacks.Resume(tmp_path / folder.format(rate)))

        study = optuna.create_study(sampler=optuna.samplers.GridSampler({"rate": RATES}))
        study.optimize(objective)
        return [t.value for t in sorted(study.trials, key=lambda t: t.params["rate"])]

    assert search("{}") == expected
    with pytest.raises(ValueError, match="another experiment"):
        search("shared")


def test_keras_tuner(expected, tmp_path):
    import keras_tuner

    def search(name, *listed):
        tuner = keras_tuner.GridSearch(
            lambda hp: build(hp.Choice("rate", RATES)), "val_loss", directory=tmp_path / name
        )
        listed = [callbacks.PolyakAveraging(), *listed]
        tuner.search(X, Y, validation_data=(X, Y), callbacks=listed, **FIT)
        return tuner, list(tuner.oracle.trials.values())

    tuner, trials = search("own")
    assert [trial.score for trial in trials] == expected
    assert tuner.get_best_models()[0].evaluate(X, Y, verbose=0) == expected[1]
    _, (first, second) = search("shared", callbacks.Resume(tmp_path / "resume"))
    assert (first.score, second.status) == (expected[0], "FAILED")
    assert "another experiment" in second.message


def test_grid_search(expected, tmp_path):
    from sklearn.model_selection import GridSearchCV

    def search(jobs, *listed):
        regressor = keras.wrappers.SKLearnRegressor(lambda X, y, rate: build(rate))
        grid = {"model_kwargs": [{"rate": rate} for rate in RATES]}
        how = {"cv": [(np.arange(len(X)),) * 2], "refit": False, "error_score": "raise"}
        found = GridSearchCV(regressor, grid, scoring="neg_mean_squared_error", n_jobs=jobs, **how)
        found.fit(X, Y[:, 0], callbacks=[callbacks.PolyakAveraging(), *listed], **FIT)
        return list(-found.cv_results_["mean_test_score"])

    assert search(1) == expected  # One callback object for all fits.
    assert search(2) == expected
    with pytest.raises(ValueError, match="another experiment"):
        search(1, callbacks.Resume(tmp_path))


AUTOLOG = """
import keras, kerasx, mlflow, numpy as np
mlflow.set_tracking_uri("mlflow")
mlflow.keras.autolog(log_models=False, log_datasets=False)
run_id = None
for _ in range(2):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    listed = [kerasx.callbacks.OneOverEpoch(1), kerasx.callbacks.Resume("resume")]
    with mlflow.start_run(run_id) as run:
        listed.append(kerasx.callbacks.TimeLimit(1e6 if run_id else 0))
        model.fit(kerasx.data.batches((np.ones((4, 1)), np.ones(4)), 2), epochs=3, callbacks=listed)
    run_id = run.info.run_id
logged = mlflow.MlflowClient().get_metric_history(run_id, "learning_rate")
print(sorted((point.step, round(point.value, 3)) for point in logged))
"""


def test_mlflow_logs_the_rate_of_a_resumed_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    (tmp_path / "script.py").write_text(AUTOLOG)
    done = warm.python("script.py", cwd=tmp_path)
    assert done.stdout.endswith("[(0, 0.5), (1, 0.333), (2, 0.25)]\n"), done.stderr[-3000:]


def averaged():
    model = kerasx.Model.adopt(mlp())
    model.compile(
        kerasx.optimizers.Lookahead(keras.optimizers.SGD(schedules.StepLR(0.1, 2))), "mse"
    )
    model.fit(*regression(), callbacks=[callbacks.PolyakAveraging()], verbose=0)
    return model, model


def ensemble():
    model = kerasx.ensemble.Ensemble([mlp(seed=0), mlp(seed=1)], member_weights=[1, 3])
    model.compile("sgd", "mse")
    model.fit(*regression(), verbose=0)
    return model, model


def gan():
    model = kerasx.gan.AlternatingGAN(mlp(outputs=4), mlp(outputs=1), latent_dim=4)
    model.compile("sgd", "sgd")
    model.fit(X, verbose=0)
    return model, model.generator


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("make", [averaged, ensemble, gan])
def test_tflite_gives_the_predictions(make, tmp_path):
    import tensorflow as tf

    model, predictor = make()
    model.export(tmp_path, verbose=False)
    content = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    run = tf.lite.Interpreter(model_content=content).get_signature_runner("serving_default")
    (name,) = run.get_input_details()
    (output,) = run(**{name: X}).values()
    np.testing.assert_allclose(output, predictor.predict(X, verbose=0), atol=1e-5)
