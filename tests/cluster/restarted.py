"""A worker under torchrun. In the first attempt, the last worker dies in the second epoch.

python -m torch.distributed.run ... -m tests.cluster.restarted FOLDER
"""

import json
import os
import sys
from pathlib import Path

import keras

import kerasx
from tests import jobs
from tests.helpers import mlp, regression


def train(*listed):
    (model := mlp(kerasx.Model)).compile(keras.optimizers.SGD(0.1, 0.5), "mse")
    model.fit(kerasx.data.batches(regression(16), 8), epochs=3, callbacks=listed, verbose=0)
    return jobs.weights(model)


if __name__ == "__main__":
    folder, rank, epochs = Path(sys.argv[1]), os.environ["RANK"], []

    def begin(epoch, logs):
        epochs.append(epoch)
        if (rank, epoch) == ("1", 1) and not (folder / "died").exists():
            (folder / "died").touch()
            os._exit(1)

    with kerasx.distribute.get_strategy(timeout=60).scope():
        watch = keras.callbacks.LambdaCallback(on_epoch_begin=begin)
        weights = train(watch, kerasx.callbacks.Resume(folder / "run", background=False))
    found = {"weights": weights, "epochs": epochs, "chief": kerasx.distribute.is_chief()}
    found["torch"] = "torch" in sys.modules
    (folder / f"restarted-{rank}.json").write_text(json.dumps(found))
