"""What stands in for a TPU, and that nothing is traced or kept more often than it must be."""

import gc

import keras
import pytest

import kerasx
from kerasx.loop.run import Run
from tests import jobs
from tests.helpers import OLD_KERAS, assert_same_logs, assert_same_weights, mlp, regression

pytestmark = pytest.mark.only("tensorflow")
tf = pytest.importorskip("tensorflow")


@pytest.mark.parametrize("job", [jobs.model, jobs.gan, jobs.ensemble])
def test_a_steered_step_is_one_xla_program_with_static_shapes(job, monkeypatch):
    programs = []

    def look(model, data, listed):
        class Look(keras.callbacks.Callback):
            def on_epoch_begin(self, epoch, logs=None):
                steering = Run.of(model).steering

                def step(batch):
                    with steering.installed(), steering.step():
                        return model.train_step(batch)

                compiled = tf.function(step, jit_compile=True, autograph=False)
                programs.append(compiled.experimental_get_compiler_ir(batch)("hlo"))
                raise KeyboardInterrupt

        batch = tf.nest.map_structure(lambda array: tf.constant(array[:8]), data)
        model.fit(
            kerasx.data.batches(data, 8),
            validation_data=data,
            callbacks=[*listed, Look()],
            epochs=2,
        )

    monkeypatch.setattr(jobs, "fit", lambda model, data, listed, *_: look(model, data, listed))
    with pytest.raises(KeyboardInterrupt):
        job({"jit_compile": True})
    (program,) = programs
    assert " dot(" in program
    for host_or_dynamic in ("custom-call", "feed(", " send(", " recv(", "[<=", "[?"):
        assert host_or_dynamic not in program


@pytest.mark.parametrize("sizes", [[8] * 7 + [3], [4, 4, 2, 4, 2, 2, 2, 2, 2, 4]])
def test_chunks_of_batches_give_what_single_steps_give(sizes, monkeypatch):
    monkeypatch.setattr("kerasx.backends.tensorflow.chunks.CHUNK_BYTES", 3 * 8 * 6 * 4)
    x, y = regression(sum(sizes))
    parts = tuple(tf.RaggedTensor.from_row_lengths(array, sizes) for array in (x, y))
    data = tf.data.Dataset.range(len(sizes)).map(lambda i: (parts[0][i], parts[1][i]))
    models, logs = [mlp(), mlp(kerasx.Model)], []
    for model, settings in zip(
        models, [{}, {"jit_compile": True, "steps_per_execution": 5}], strict=True
    ):
        model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"], **settings)
        logs.append(
            model.fit(data, epochs=2, validation_data=data, shuffle=False, verbose=0).history
        )
    assert_same_weights(*models)
    assert_same_logs(*logs)


@pytest.mark.skipif(OLD_KERAS, reason="there Keras itself hides the batch size")
def test_a_single_step_sees_static_shapes_as_in_keras():
    class Static(keras.Layer):
        def call(self, x):
            return keras.ops.reshape(x, (x.shape[0], -1))

        def compute_output_shape(self, shape):
            return shape

    data = tf.data.Dataset.from_tensor_slices(regression(32)).batch(8)
    models = [mlp(cls, middle=[Static()]) for cls in (keras.Model, kerasx.Model)]
    for model in models:
        model.compile("sgd", "mse")
        model.fit(data, shuffle=False, verbose=0)
    assert_same_weights(*models)


@pytest.mark.parametrize("kind", ["stock", "gan", "ensemble"])
def test_nothing_is_traced_again_or_piles_up(kind):
    traces = []

    class Counting(keras.Layer):
        def call(self, x):
            traces.append(1)
            return x

    def network(**sizes):
        return mlp(middle=[Counting()], **sizes)

    data, listed = (jobs.X, jobs.Y), jobs.control()
    if kind == "gan":
        model = kerasx.gan.AlternatingGAN(network(outputs=4), network(outputs=1), 4)
        model.compile(jobs.sgd, jobs.sgd)
        data, listed = jobs.X, jobs.control("val_generator_loss")
    else:
        model = kerasx.ensemble.Ensemble([network()]) if kind == "ensemble" else network()
        model.compile(jobs.sgd(), "mse")
        listed = [jobs.control] if kind == "ensemble" else listed

    def fit(first, last):
        batches = kerasx.data.batches(data, 8)
        arguments = {"validation_data": data, "callbacks": listed, "verbose": 0}
        model.fit(batches, initial_epoch=first, epochs=last, **arguments)
        gc.collect()
        kept = sum(type(o) in (keras.Variable, Run) for o in gc.get_objects())
        return len(traces), kept

    first = fit(0, 2)
    assert fit(2, 12) == first
    assert fit(12, 13) == first
