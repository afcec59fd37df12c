"""Which variables LayerwiseDecay gives which depth."""

import keras
import numpy as np
import pytest
from keras.layers import Dense
from keras.optimizers import SGD

from kerasx.optimizers import LayerwiseDecay
from tests.helpers import count, downhill

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAMES = [
    "stem",
    "stem_2",
    "s1_block1_a",
    "s1_block1_b",
    "s1_block10_a",
    "pool",
    "s2_block1_a",
    "top",
]


def parallel():
    """Weights from 0 with gradient -1, so that one step of SGD leaves each at its multiplier."""
    inputs = keras.Input((1,))
    parts = [Dense(1, use_bias=False, kernel_initializer="zeros", name=n)(inputs) for n in NAMES]
    return keras.Model(inputs, keras.layers.Dropout(0.0)(keras.layers.Add()(parts)))


@pytest.mark.parametrize(
    ("arguments", "depths"),
    [
        (lambda m: {"layers": m.layers}, [7, 6, 5, 4, 3, 2, 1, 0]),
        (lambda m: {"group_by": "block"}, [5, 5, 4, 4, 3, 2, 1, 0]),
        (lambda m: {"group_by": r"s\d"}, [4, 4, 3, 3, 3, 2, 1, 0]),
        (lambda m: {"layers": m.layers[2:6], "group_by": "block"}, [0, 2, 1, 1, 0, 0, 0, 0]),
    ],
)
def test_depths(arguments, depths):
    model = parallel()
    made = LayerwiseDecay(SGD(1.0), 0.5, **arguments(model))
    copy = LayerwiseDecay.from_config(made.get_config())
    model.compile(made, downhill, run_eagerly=True)
    count(model, [], 1)
    assert list(-np.log2(np.ravel(model.get_weights()))) == depths
    assert copy.summary(model.trainable_variables) == made.summary()


def test_a_frozen_layer_takes_no_depth():
    model = parallel()
    model.get_layer("pool").trainable = False
    rows = LayerwiseDecay("sgd", 0.5, model.layers).summary(model.trainable_variables).splitlines()
    assert [float(row.split()[1]) for row in rows[-3:]] == [0.25, 0.5, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group_by": "("}, "`group_by` must be None, 'block' or"),
        ({"group_by": 3}, "`group_by` must be None, 'block' or"),
        ({"group_by": "stage"}, "`group_by` must be what finds a block.*stem/kernel"),
        ({"layers": [3]}, "`layers` must be made of layers"),
        ({"layers": ["nothing"]}, "`layers` must be made of what matches.*'nothing'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        LayerwiseDecay("sgd", 0.5, **arguments).build(parallel().trainable_variables)


def test_resnet50():
    model = keras.applications.ResNet50(weights=None, classes=2)
    with pytest.warns(UserWarning, match="107 depths.*conv1_conv/kernel by 6e-14.*group_by"):
        LayerwiseDecay("sgd", 0.75).build(model.trainable_variables)
    grouped = LayerwiseDecay("sgd", 0.75, model.layers, group_by="block")
    grouped.build(model.trainable_variables)
    # The stem, 3 + 4 + 6 + 3 blocks and the head.
    assert sorted(set(grouped.get_config()["factors"])) == [0.75**n for n in range(17, -1, -1)]
