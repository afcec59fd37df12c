import json

import pytest

from kerasx import distribute
from tests.helpers import BACKEND

on_tensorflow = pytest.mark.tensorflow


@on_tensorflow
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


@on_tensorflow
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


@on_tensorflow
def test_the_cpu_cannot_be_split_late():
    distribute.get_strategy("mirrored")
    with pytest.raises(RuntimeError, match="before making any tensor"):
        distribute.split_cpu(3)


@pytest.mark.skipif(BACKEND == "tensorflow", reason="is about the other backends")
def test_other_backends_are_told_what_to_use():
    with pytest.raises(RuntimeError, match="DataParallel"):
        distribute.get_strategy()
