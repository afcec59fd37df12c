"""A run that one process began, and that two workers continue with larger batches.

python -m tests.cluster.changed larger FOLDER
"""

from keras.optimizers import SGD

import kerasx
from kerasx.callbacks import Resume
from tests.changing.scripts import examples, seen, tally
from tests.cluster.scripts import main


def train(folder, size, micro_batches, *listed):
    model = tally(24, SGD(1.0, gradient_accumulation_steps=micro_batches), kerasx.Model, None)
    data = kerasx.data.batches(examples(24), size, shuffle=False)
    model.fit(data, callbacks=[Resume(folder / "run"), *listed], verbose=0)
    return seen(model)


def larger(shared, own):
    yield train(shared, 8, None)


if __name__ == "__main__":
    main(globals())
