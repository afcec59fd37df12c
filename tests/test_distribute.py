import contextlib
import json

import keras
import pytest

import kerasx
from kerasx import distribute
from tests.helpers import assert_same_weights, mlp, outcome, regression


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize(("name", "replicas"), [("auto", 2), ("mirrored", 2), ("one_device", 1)])
def test_strategies_by_name(name, replicas, monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    strategy = distribute.get_strategy(name)
    assert strategy.num_replicas_in_sync == replicas
    assert distribute.is_chief(strategy)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["parameter_server"], "asynchronous"),
        (["central_storage"], "wrong metrics"),
        (["mirored"], "'mirrored'"),
        (["tpu"], "tpu_address"),
        (["mirrored", "local"], "tpu_address"),
    ],
)
def test_what_cannot_be_right_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        distribute.get_strategy(*arguments)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "JSON with a `cluster`"),
        (json.dumps({"cluster": {"worker": []}, "task": {"type": "worker", "index": 0}}), "task"),
        (
            json.dumps({"cluster": {"ps": ["127.0.0.1:1"]}, "task": {"type": "ps", "index": 0}}),
            "parameter servers",
        ),
    ],
)
def test_a_bad_cluster_is_refused(config, message, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(ValueError, match=message):
        distribute.get_strategy("multi_worker")


@pytest.mark.only("tensorflow")
def test_the_cpu_cannot_be_split_late():
    distribute.get_strategy("mirrored")
    with pytest.raises(RuntimeError, match="before making any tensor"):
        distribute.split_cpu(3)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("name", ["auto", "multi_worker"])
@pytest.mark.parametrize("config", [{}, {"task": {"type": "evaluator", "index": "0"}}])
def test_a_process_outside_any_training_cluster_uses_its_own_devices(name, config, monkeypatch):
    cluster = {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config and config | {"cluster": cluster}))
    strategy = distribute.get_strategy(name)
    assert type(strategy).__name__ == "MirroredStrategy"
    assert distribute.is_chief(strategy)


@pytest.mark.only("jax", "torch")
@pytest.mark.parametrize(
    "values", [("", "", ""), ("127.0.0.1", "2", "0"), ("127.0.0.1:1", "2", "2"), ("", "2", "0")]
)
def test_a_bad_cluster_of_other_backends_is_refused(values, monkeypatch):
    for name, value in zip(("JOB_ADDRESSES", "NUM_PROCESSES", "PROCESS_ID"), values, strict=True):
        monkeypatch.setenv(f"KERAS_DISTRIBUTION_{name}", value)
    with pytest.raises(ValueError, match=r"KERAS_DISTRIBUTION_PROCESS_ID.*host:port"):
        distribute.get_strategy("multi_worker")


@pytest.mark.only("jax", "torch")
def test_what_another_backend_lacks_is_refused():
    with pytest.raises(ValueError, match="multi_worker"):
        distribute.get_strategy("tpu", "local")
    keras.ops.ones(1)
    with pytest.raises(RuntimeError, match=r"before making any tensor|several workers"):
        distribute.split_cpu(3)


@pytest.mark.only("jax")
def test_a_model_keeps_its_strategy_outside_the_scope():
    with distribute.get_strategy("mirrored").scope():
        model = mlp(kerasx.Model)
    for each in (model, alone := mlp()):
        each.compile("sgd", "mse")
        average = kerasx.callbacks.PolyakAveraging()
        each.fit(kerasx.data.batches(regression(33), 8), callbacks=[average], verbose=0)
    assert [len(each.weights[0].value.devices()) for each in (model, alone)] == [2, 1]
    assert_same_weights(model, alone)


@pytest.mark.only("jax")
def test_an_ensemble_runs_outside_the_scope_as_it_does_inside():
    strategy, results = distribute.get_strategy("mirrored"), []
    for scope in (strategy.scope(), contextlib.nullcontext()):
        with strategy.scope():
            (model := kerasx.ensemble.Ensemble([mlp()])).compile("sgd", "mse")
        large = {"validation_data": regression(8), "validation_batch_size": 10**5}
        with scope:
            model.fit(kerasx.data.batches(regression(16), 8), epochs=2, verbose=0, **large)
        results.append(outcome(model))
    assert results[0] == results[1]


def test_on_one_device_the_global_batch_is_the_batch():
    rows = {"a": keras.ops.ones((3, 2))}
    with distribute.get_strategy("one_device").scope():
        assert distribute.global_batch(rows)["a"] is rows["a"]
        assert distribute.is_chief()
    with pytest.raises(ValueError, match="a row for each example"):
        distribute.global_batch(keras.ops.ones(()))


@pytest.mark.only("tensorflow")
def test_a_stock_model_cannot_gather_its_batch(mirrored):
    with mirrored.scope():
        (model := mlp()).compile("sgd", lambda y, z: keras.ops.mean(distribute.global_batch(z)))
    with pytest.raises(ValueError, match=r"kerasx\.Model\.adopt"):
        model.fit(*regression(16), batch_size=8, verbose=0)
