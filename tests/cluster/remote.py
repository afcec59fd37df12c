"""A client whose one device is in another process, as a remote TPU is.

python -m tests.cluster.remote client FOLDER
"""

import json
import os
import sys
from pathlib import Path

import keras

import kerasx
from kerasx import callbacks
from tests import jobs
from tests.cluster import scripts
from tests.helpers import mlp


def train(folder):
    def stock(epochs):
        (model := mlp()).compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse")
        data = kerasx.data.batches((scripts.X, scripts.Y), 8)
        listed = [*jobs.control(), callbacks.Resume(folder)]
        how = {"steps_per_epoch": 3, "validation_data": data, "callbacks": listed, "verbose": 0}
        return scripts.outcome(model, model.fit(data, epochs=epochs, **how))

    stock(2)
    found = {"stock": stock(4), "model": scripts.regress("batches", 3)}
    return found | {
        job.__name__: job() for job in (scripts.conditional_wgan, scripts.towers, scripts.folds)
    }


if __name__ == "__main__":
    import tensorflow as tf

    shared = Path(sys.argv[2])
    client, server = json.loads(os.environ.pop("TF_CONFIG"))["cluster"]["worker"]
    cluster = tf.train.ClusterSpec({"worker": [server], "localhost": [client]})
    if os.environ["LOCAL_RANK"] == "1":
        tf.distribute.Server(cluster, "worker", 0, "grpc").join()
    tf.config.experimental_connect_to_cluster(cluster)
    with tf.distribute.OneDeviceStrategy("/job:worker/replica:0/task:0/device:CPU:0").scope():
        (shared / "client-0.json").write_text(json.dumps(train(shared / "remote")))
