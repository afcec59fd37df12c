"""What a worker asks of its framework, on machines with GPUs that these tests stand in for."""

import concurrent.futures
import json
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import kerasx
from kerasx.backends import backend, torchrun
from tests.helpers import HUNG, in_jobs, mlp, regression, skip_on_old_keras


@pytest.fixture
def second_worker(monkeypatch):
    """Gives a function that joins as the second of two workers, with more variables set."""

    def join(**variables):
        given = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "WORLD_SIZE": "2", "RANK": "1"}
        for name, value in (given | variables).items():
            monkeypatch.setenv(name, value)
        kerasx.distribute.get_strategy()

    return join


class Joined(Exception):
    """Raised in place of connecting."""


def stop(*args, **kwargs):
    raise Joined(args, kwargs)


@pytest.mark.only("jax")
@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({}, None),
        ({"LOCAL_RANK": "1"}, [1]),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}, [0]),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}, None),
        ({"LOCAL_RANK": "1", "JAX_LOCAL_DEVICE_IDS": "2,3"}, None),
    ],
)
def test_jax_workers_that_share_a_machine_take_one_gpu(variables, gpus, second_worker, monkeypatch):
    monkeypatch.setattr("jax.distributed.initialize", stop)
    with pytest.raises(Joined) as joined:
        second_worker(**variables)
    assert joined.value.args[1]["local_device_ids"] == gpus
    with pytest.raises(ValueError, match=r"`LOCAL_RANK` must be .* from 0"):
        second_worker(LOCAL_RANK="-1", LOCAL_WORLD_SIZE="2", JAX_LOCAL_DEVICE_IDS="")


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("device", "variables", "gpus", "exchange"),
    [
        ("gpu", {}, [0], "nccl"),
        ("gpu", {"LOCAL_RANK": "3"}, [3], "nccl"),
        ("cpu", {"LOCAL_RANK": "3"}, [], "gloo"),
    ],
)
def test_torch_follows_the_device_of_keras_and_the_local_rank(
    device, variables, gpus, exchange, second_worker, monkeypatch
):
    skip_on_old_keras("has no process groups")
    chosen = []
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.set_device", chosen.append)
    monkeypatch.setattr("torch.distributed.init_process_group", stop)
    with keras.device(device), pytest.raises(Joined) as joined:
        second_worker(**variables)
    assert (chosen, joined.value.args[0]) == (gpus, (exchange,))


@pytest.mark.only("torch")
def test_workers_do_not_read_what_a_dead_chief_has_left_in_the_store(monkeypatch):
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True)
    address = f"127.0.0.1:{store.port}"
    with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="1 of 3 workers"):
        clock = SimpleNamespace(monotonic=iter([0, 0, 2 * HUNG]).__next__, sleep=lambda _: None)
        patch.setattr(torchrun, "time", clock)
        torchrun.broadcast("old", address, 3, 0, HUNG)
    assert json.loads(store.get("kerasx/to/1"))[1] == "old"
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        calls = [
            pool.submit(torchrun.broadcast, f"from {rank}", address, 3, rank, HUNG)
            for rank in (2, 1, 0)
        ]
    assert [call.result() for call in calls] == ["from 0"] * 3


class Gpus:
    """Four CUDA devices whose generators are the CPU's. Only 1 and the current one have memory."""

    def __init__(self, monkeypatch):
        import torch

        self.current, self.touched, self.initialized = 0, set(), True
        self.generators = [torch.Generator().manual_seed(index) for index in range(4)]
        for name, function in {
            "is_available": lambda: True,
            "is_initialized": lambda: self.initialized,
            "device_count": lambda: 4,
            "current_device": lambda: self.current,
            "max_memory_reserved": lambda index: int(index == 1),
            "get_rng_state": lambda device: self.touch(device).get_state(),
            "set_rng_state": lambda state, device: self.touch(device).set_state(state),
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    def touch(self, index):
        self.touched.add(index)
        return self.generators[index]

    def draw(self, index):
        import torch

        return torch.rand((), generator=self.generators[index]).item()


@pytest.mark.only("torch")
def test_the_generators_of_all_gpus_in_use_are_resumed(monkeypatch, tmp_path):
    drawn = []

    def script(job):
        gpus = Gpus(monkeypatch)
        draw = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: drawn.append([gpus.draw(0), gpus.draw(1)])
        )
        (model := mlp()).compile("sgd", "mse")
        listed = [draw, job, kerasx.callbacks.Resume(tmp_path)]
        model.fit(kerasx.data.batches(regression(8), 2), callbacks=listed, verbose=0)
        assert gpus.touched == {0, 1}

    in_jobs(script, 2)
    unbroken = Gpus(monkeypatch)
    assert drawn == [[unbroken.draw(0), unbroken.draw(1)] for _ in range(4)]


@pytest.mark.only("torch")
def test_a_stored_cuda_generator_goes_to_the_current_gpu(monkeypatch):
    gpus = Gpus(monkeypatch)
    stored = {"torch.cuda": np.array(gpus.generators[0].get_state())}
    gpus.current, gpus.initialized = 2, False
    assert list(backend.get_random()) == ["torch"]
    backend.set_random(stored)
    assert (gpus.touched, gpus.draw(2)) == ({2}, gpus.draw(0))
