"""Input for devices that cannot call the client's Python, as those of a remote TPU cannot."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kerasx
from tests.cluster import remote
from tests.cluster.launching import cluster, results
from tests.helpers import HUNG, assert_same_logs

pytestmark = pytest.mark.only("tensorflow")


@given(
    size=st.integers(4, 30), batch=st.integers(1, 4), epoch=st.integers(0, 3), drop=st.booleans()
)
def test_an_epoch_survives_as_a_graph_and_has_static_shapes(size, batch, epoch, drop):
    import tensorflow as tf

    from kerasx.backends.tensorflow.remote import as_dataset

    arrays = {"number": np.arange(size), "text": np.arange(size).astype(str)}, np.ones((size, 2))
    batches = kerasx.data.batches(arrays, batch, drop_remainder=drop)
    batches.epoch = epoch
    data = as_dataset(batches)
    # As it is sent to a worker. That fails on any state outside the graph.
    graph = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(data), external_state_policy=2
    )
    assert b"PyFunc" not in graph.numpy()
    sent = tf.data.experimental.from_variant(
        tf.raw_ops.DatasetFromGraph(graph_def=graph), data.element_spec
    )
    assert [x["number"].numpy().tolist() for x, _ in sent] == [
        x["number"].tolist() for x, _ in batches
    ]
    if drop:
        assert [spec.shape[0] for spec in tf.nest.flatten(data.element_spec)] == [batch] * 3


@pytest.mark.cluster
def test_a_device_in_another_process_trains_on_batches(tmp_path):
    with cluster("remote", "client", tmp_path) as (client, _):
        client.wait(timeout=HUNG)
    (found,) = results("client", tmp_path, 1)
    for name, expected in remote.train(tmp_path / "local").items():
        assert_same_logs(found[name], expected)
