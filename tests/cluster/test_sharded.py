"""JAX's `ModelParallel`."""

import json
import shutil
import zipfile

import keras
import numpy as np
import pytest

from kerasx import callbacks, optimizers
from kerasx._util._constants import ShardedArray
from kerasx.backends.cluster import Workers
from kerasx.runs import shards, stores
from kerasx.runs.encoding import Damaged
from tests.cluster import sharded
from tests.cluster.launching import cluster, finish, results
from tests.helpers import HUNG, assert_same_logs, mlp, regression
from tests.test_stored import STORED

pytestmark = pytest.mark.only("jax")


@pytest.mark.parametrize("kind", ["callback", "wrappers"])
def test_what_is_kept_for_a_weight_is_sharded_like_it(kind):
    with sharded.model_parallel().scope():
        model, average = mlp(), callbacks.PolyakAveraging()
        wrapped = optimizers.Averaged(optimizers.Lookahead(optimizers.Prodigy()))
        model.compile(keras.optimizers.Adam() if kind == "callback" else wrapped, "mse")
        model.fit(*regression(16), epochs=2, callbacks=[average] * (kind == "callback"), verbose=0)
    state = list(model.optimizer.variables)
    if kind == "callback":
        state += [*average.get_state()["variables"], *average.get_state()["later_variables"]]
    parts = [v.value.addressable_shards[0].data.shape for v in state if tuple(v.shape) == (4, 8)]
    assert len(parts) >= 4
    assert set(parts) == {(4, 4)}


@pytest.mark.cluster
def test_weights_spread_over_processes_are_saved_in_parts_and_resumed(tmp_path):
    with cluster("sharded", "first", tmp_path) as processes:
        codes = [process.wait(timeout=HUNG) for process in processes]
    chief, other = results("first", tmp_path)
    assert chief == other
    assert codes[0] not in (0, -9)
    for kind, found in chief.items():
        assert_same_logs(found, sharded.result(sharded.train(kind)))
    (save,) = (tmp_path / "stopped").glob("epoch-*")
    assert save.name == "epoch-000001-step-000001.zip"
    content = json.loads(zipfile.ZipFile(save).read("state.json"))
    in_shards = ["shards" in node for node in content["state"]["variables"]["model"]]
    assert in_shards == [True, False, True, False]
    assert [path.name for path in (tmp_path / "stopped").glob("shards-*")] == content["needs"]

    for later in tmp_path.glob("*/epoch-*.zip"):
        if later.stem > save.stem:
            later.unlink()
    shutil.copytree(tmp_path / "stopped", tmp_path / "alone")
    shutil.copytree(STORED / "resume_2_sharded", tmp_path / "stored")
    for damage in (lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])):
        shutil.copytree(tmp_path / "stopped", folder := tmp_path / "damaged", dirs_exist_ok=True)
        for file in folder.glob("shards-*/ocdbt.process_0/d/*"), folder.glob("shards-*/d/*"):
            for path in file:
                path.write_bytes(damage(path.read_bytes()))
        with pytest.raises(ValueError, match=r"No save .* shards-"):
            sharded.train("stock", callbacks.Resume(folder))
    assert finish("sharded", "second", tmp_path) == [chief, other]
    alone = sharded.train(
        "stock", watcher := sharded.Signal(), callbacks.Resume(tmp_path / "alone")
    )
    assert_same_logs(sharded.result(alone), chief["stock"])
    assert watcher.batches == 5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_changed_byte_in_a_shard_is_damage(dtype, tmp_path):
    import jax

    array = jax.numpy.asarray(np.random.default_rng(0).normal(size=(500, 100)), dtype)
    mesh = sharded.model_parallel().device_mesh.backend_mesh
    array = jax.device_put(array, jax.NamedSharding(mesh, jax.P(None, mesh.axis_names[-1])))
    store, node = stores.at(str(tmp_path)), {}
    folders, wait = shards.write(store, [(node, ShardedArray(array))], Workers())
    wait()
    assert (shards.read(store, [node], folders)[0] == np.asarray(array)).all()
    largest = max(tmp_path.rglob("d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 3] ^= 1
    largest.write_bytes(content)
    with pytest.raises(Damaged):
        shards.read(store, [node], folders)
