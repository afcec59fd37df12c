"""Which variables LayerwiseDecay gives which depth."""

import keras
import numpy as np
import pytest
from keras import ops
from keras.optimizers import SGD

from kerasx.optimizers import LayerwiseDecay
from tests.helpers import count, downhill, values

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


@keras.saving.register_keras_serializable("tests")
class Shift(keras.Layer):
    """A weight from 0 with gradient -1, so that one step of SGD leaves it at its multiplier."""

    def build(self, shape):
        self.kernel = self.add_weight((1,), "zeros", name="kernel")

    def call(self, x):
        return x + self.kernel


def chain(names=NAMES):
    x = inputs = keras.Input((1,))
    for name in names:
        x = Shift(name=name)(x)
    return keras.Model(inputs, keras.layers.Dropout(0.0)(x))


def depths_in(model, optimizer, **how):
    model.compile(optimizer, downhill, **how)
    count(model, [], 1)
    return {w.path: round(-np.log2(values([w])[0].item())) for w in model.weights}


@pytest.mark.parametrize(
    ("arguments", "depths"),
    [
        (lambda m: {"layers": m.layers}, [7, 6, 5, 4, 3, 2, 1, 0]),
        (lambda m: {}, [5, 5, 4, 4, 3, 2, 1, 0]),
        (lambda m: {"layers": m}, [5, 5, 4, 4, 3, 2, 1, 0]),
        (lambda m: {"group_by": "layer"}, [7, 6, 5, 4, 3, 2, 1, 0]),
        (lambda m: {"group_by": "block"}, [5, 5, 4, 4, 3, 2, 1, 0]),
        (lambda m: {"group_by": r"s\d"}, [4, 4, 3, 3, 3, 2, 1, 0]),
        (lambda m: {"layers": m.layers[2:6], "group_by": "block"}, [0, 2, 1, 1, 0, 0, 0, 0]),
    ],
)
def test_depths(arguments, depths):
    model = chain()
    made = LayerwiseDecay(SGD(1.0), 0.5, **arguments(model))
    copy = LayerwiseDecay.from_config(made.get_config())
    model.compile(made, downhill, run_eagerly=True)
    count(model, [], 1)
    assert list(-np.log2(np.ravel(model.get_weights()))) == depths
    assert copy.summary(model.trainable_variables) == made.summary()


def test_a_frozen_layer_takes_no_depth():
    model = chain()
    model.get_layer("pool").trainable = False
    rows = LayerwiseDecay("sgd", 0.5, model.layers).summary(model.trainable_variables).splitlines()
    assert [float(row.split()[1]) for row in rows[-3:]] == [0.25, 0.5, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group_by": "("}, "`group_by` must be None, 'block', 'layer' or"),
        ({"group_by": 3}, "`group_by` must be None, 'block', 'layer' or"),
        ({"group_by": "stage"}, "`group_by` must be what finds a block.*stem/kernel"),
        ({"layers": [3]}, "`layers` must be made of layers"),
        ({"layers": ["nothing"]}, "`layers` must be made of what matches.*'nothing'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        LayerwiseDecay("sgd", 0.5, **arguments).build(chain().trainable_variables)


def test_resnet50():
    model = keras.applications.ResNet50(weights=None, classes=2)
    alone, compiled = LayerwiseDecay("sgd", 0.75), LayerwiseDecay("sgd", 0.75)
    model.compile(compiled, "mse")
    assert alone.summary(model.trainable_variables) == compiled.summary(model.trainable_variables)
    # The stem, 3 + 4 + 6 + 3 blocks and the head.
    assert sorted(set(alone.get_config()["factors"])) == [0.75**n for n in range(17, -1, -1)]


def test_default_depths_at_which_nothing_trains_are_refused():
    variables = chain([f"dense_{n}" for n in range(20)]).trainable_variables
    with pytest.raises(ValueError, match=r"20 depths.*dense_0/kernel by 2e-06.*group_by"):
        LayerwiseDecay("sgd", 0.5).build(variables)
    assert "1.907e-06" in LayerwiseDecay("sgd", 0.5, group_by="layer").summary(variables)


class Tower(keras.Layer):
    def __init__(self, name):
        super().__init__(name=name)
        self.blocks = [Shift(name=f"block{suffix}") for suffix in ("_2", "_1", "")]

    def call(self, x):
        for block in reversed(self.blocks):
            x = block(x)
        return x


class Towers(keras.Model):
    """It makes its layers in the reverse of the order in which it calls them."""

    def __init__(self, names, between):
        super().__init__(name="net")
        self.head, self.towers, self.between = Shift(name="head"), list(map(Tower, names)), between

    def call(self, x):
        return self.head(self.between(sum(tower(x[:, :1]) for tower in self.towers)))


def needs_real_tensors(x):
    assert not isinstance(x, keras.KerasTensor)
    return x


@pytest.mark.parametrize(("names", "between"), [("ab", ops.copy), ("a", needs_real_tensors)])
def test_depths_follow_the_forward_pass_of_a_subclass(names, between):
    model = Towers(names, between)
    blocks = {"block": 3, "block_1": 2, "block_2": 1}
    expected = {f"net/{t}/{name}/kernel": n for t in names for name, n in blocks.items()}
    found = depths_in(model, LayerwiseDecay(SGD(1.0), 0.5, group_by="block"))
    assert found == expected | {"net/head/kernel": 0}
    assert not hasattr(model.head, "output")  # No symbolic call has stayed.


class Positioned(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.scale = self.add_weight((1,), "zeros", name="last")
        self.body, self.place, self.unused = (Shift(name=n) for n in ("body", "place", "unused"))
        self.unused.build((1,))

    def call(self, x):
        return self.body(x + self.place(ops.zeros((1, 1)))) + self.scale


def test_a_layer_that_is_called_on_a_constant_keeps_its_place():
    model = Positioned()
    model(np.zeros((1, 1)))
    model.compile(optimizer := LayerwiseDecay("sgd", 0.5), "mse")
    optimizer.build(model.trainable_variables)
    paths = [variable.path for variable in model.trainable_variables]
    found = dict(zip(paths, optimizer.get_config()["factors"], strict=True))
    assert (found["net/place/kernel"], found["net/body/kernel"]) == (0.5, 1)


def test_towers_of_a_graph_end_at_the_same_depth():
    inputs = keras.Input((1,))
    long, short = chain(["a_block1_x", "a_block2_x", "a_block3_x"]), chain(["b_block1_x"])
    model = keras.Model(inputs, Shift(name="head")(long(inputs) + short(inputs)))
    found = depths_in(model, LayerwiseDecay(SGD(1.0), 0.5), run_eagerly=True)
    assert [depth for _, depth in sorted(found.items())] == [3, 2, 1, 1, 0]
