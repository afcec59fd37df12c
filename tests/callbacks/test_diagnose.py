"""Diagnose changes no run that goes on, and leaves one that it ends as it was a step earlier."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD, Adagrad, Adam, LossScaleOptimizer

import kerasx
from kerasx import callbacks
from kerasx.callbacks import Diagnose, Resume, Rollback
from kerasx.optimizers import SAM, SkipNonFinite
from tests import warm
from tests.callbacks.test_diagnose_faults import apply, impute, masked_mse
from tests.helpers import BACKEND, Terminate, in_jobs, mlp, outcome, regression, seeded, values

X, Y = regression(46)  # Eleven batches of 4, and one of 2.
KINDS = ("diagnosed", "rolled_back")
pytestmark = pytest.mark.filterwarnings("ignore:Training diverged")


def spoilt(*rows, value=np.nan):
    x = X.copy()
    x[list(rows)] = value
    return x


class Events(callbacks.Callback):
    def on_train_end(self, logs=None):
        self.found = [(kind, step) for kind, _, step, _ in self._run.events if kind in KINDS]


def fit(model, x, *listed, **how):
    """Returns all bits of the trained model, and the kind and step of each event."""
    y, events = None if isinstance(model, kerasx.Trainer) else Y[: len(x)], Events()
    model.fit(x, y, 4, callbacks=[*listed, events], verbose=0, **{"shuffle": False} | how)
    return state(model), events.found


def state(model):
    optimizers = [x for x in vars(model).values() if isinstance(x, keras.Optimizer)]
    found = [*model.variables, *(v for o in optimizers for v in o.variables)]
    return [array.tobytes() for array in values(v for v in found if v.name != "epochs")]


def failure(model, x, *listed, **how):
    with pytest.raises(FloatingPointError) as error:
        fit(model, x, diagnose := Diagnose(), *listed, **how)
    report = diagnose.report
    assert str(error.value).startswith(str(report))
    return report.step, report.stage, report.layer, report.rows


def noisy(optimizer="adam", cls=keras.Model, middle=(), **how):
    keras.utils.set_random_seed(0)
    dropouts = [layers.Dropout(0.2), layers.Dropout(0.2, seed=1)]
    model = mlp(cls, middle=[*middle, layers.BatchNormalization(), *dropouts])
    model.compile(optimizer, "mse", metrics=["mae"], **how)
    return model


def gan():
    model = kerasx.gan.AlternatingGAN(mlp(seed=1, outputs=4), mlp(seed=2, outputs=1), 4)
    model.compile(Adam(), Adam(), "wasserstein", penalties={"wgan_gp": 1.0})
    return model


def ensemble(**how):
    model = kerasx.ensemble.Ensemble([mlp(seed=i) for i in range(4)], **how)
    model.compile(Adam, "mse")
    return model


class OwnStep(keras.Model):
    """Its optimizer is not the compiled one, and it keeps no mean of its loss."""

    def __init__(self):
        super().__init__()
        self.net, self.own = mlp(), Adagrad(0.1)
        self.compile()

    def call(self, x):
        return self.net(x)

    def train_step(self, data):
        x, y = data[:2]
        if BACKEND == "torch":
            self.zero_grad()
            (loss := ops.mean((self.net(x) - y) ** 2)).backward()
            grads = [weight.value.grad for weight in self.net.weights]
        else:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = ops.mean((self.net(x) - y) ** 2)
            grads = tape.gradient(loss, self.net.weights)
        self.own.apply(grads, self.net.weights)
        return {"loss": loss}


MODELS = {
    "stock": noisy,
    "several steps a call": lambda: noisy(steps_per_execution=4),
    "xla": lambda: noisy(cls=kerasx.Model, jit_compile=BACKEND != "torch", steps_per_execution=5),
    "accumulating": lambda: noisy(Adam(gradient_accumulation_steps=4), kerasx.Model),
    "sam": lambda: noisy(SAM(SGD(0.1))),
    "clipping": lambda: noisy(Adam(clipvalue=0.1)),
    "gan": gan,
    "ensemble": ensemble,
    "own step": OwnStep,
}


@pytest.mark.compiled("several steps a call", "gan", "own step")
@pytest.mark.parametrize("name", MODELS)
def test_the_run_ends_as_one_without_diagnose_that_stops_before_the_bad_batch(name):
    if name == "own step" and BACKEND == "jax":
        pytest.skip("on JAX a step can change only the compiled optimizer")
    fit(expected := MODELS[name](), X[:24])
    model = MODELS[name]()
    step = 1 if name == "accumulating" else 6
    assert failure(model, spoilt(25, 27)) == (step, "input", None, [1, 3])
    assert state(model) == state(expected)


@pytest.mark.compiled("stock")
@pytest.mark.parametrize("name", [name for name in MODELS if name != "own step"])
def test_a_healthy_run_keeps_all_its_bits(name):
    def trained(*listed):
        model, how = MODELS[name](), {"epochs": 2, "shuffle": True}
        keras.utils.set_random_seed(0)
        fit(model, X, callbacks.TerminateOnNonFinite(), *listed, **how)
        return outcome(model)

    assert trained(diagnose := Diagnose()) == trained()
    assert diagnose.report is None


@pytest.mark.only("tensorflow", "torch")
def test_slots_that_the_bad_step_has_made_get_their_first_values():
    model = OwnStep()
    before = model.get_weights()
    assert failure(model, spoilt(2)) == (0, "input", None, [2])
    np.testing.assert_equal(model.get_weights(), before)
    (fresh := Adagrad(0.1)).build(model.weights)
    np.testing.assert_equal(values(model.own.variables), values(fresh.variables))


@pytest.mark.only("torch")
def test_a_step_with_an_optimizer_of_torchs():
    import torch

    class WithTorch(keras.Sequential):
        def train_step(self, data):
            self.own.zero_grad()
            (loss := self(data[0]).mean()).backward()
            self.own.step()
            return {"loss": loss}

    size = apply(lambda x: ops.sqrt(x * x), "size")
    (model := WithTorch([keras.Input((4,)), layers.Dense(3, use_bias=False), size])).compile()
    model.own = torch.optim.Adam(model.parameters())
    assert failure(model, spoilt(9, value=0)) == (2, "gradient", "size", [1])
    (slots,) = model.own.state.values()
    assert slots["step"] == 2
    assert slots["exp_avg"].isfinite().all()


@pytest.mark.compiled("None-True")
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("seed", [None, 1])
def test_the_replay_draws_the_masks_of_the_step(seed, jit):
    """Stock Keras shows which rows are dropped: those whose own weight does not learn."""

    def network(*last):
        keras.utils.set_random_seed(0)
        own = layers.Dense(1, use_bias=False, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((24,)), own, layers.Dropout(0.5, seed=seed), *last])
        model.compile(SGD(0.1), "mse", jit_compile=jit and BACKEND != "torch")
        return model

    x, how = np.eye(24, dtype="float32"), {"shuffle": False, "verbose": 0}
    (stock := network()).fit(x, np.zeros(24), **how)
    dropped = np.flatnonzero(stock.get_weights()[0] == 1).tolist()
    model, diagnose = network(apply(ops.log, "log")), Diagnose()
    with pytest.raises(FloatingPointError):
        model.fit(x, np.zeros(24), callbacks=[diagnose], **how)
    assert (diagnose.report.layer, diagnose.report.rows) == ("log", dropped)


class Mask(layers.Layer):
    def build(self, shape):
        mask = keras.initializers.Constant([0, 0, 0, -np.inf])
        self.mask = self.add_weight((4,), mask, trainable=False)

    def call(self, x):
        return x + self.mask


def test_values_that_the_model_handles_and_overflows_of_the_loss_scale_are_healthy():
    def trained(*listed):
        keras.mixed_precision.set_global_policy("mixed_float16")
        model = keras.Sequential(
            [keras.Input((4,)), apply(impute, "fill"), Mask(), layers.Softmax(), mlp()]
        )
        scaler = LossScaleOptimizer(SGD(0.1), initial_scale=2.0**19, dynamic_growth_steps=2)
        model.compile(scaler, masked_mse, steps_per_execution=3)
        y = np.where(Y > 2, np.nan, Y)
        kerasx.fit(model, spoilt(3, 9)[:36], y[:36], 4, shuffle=False, callbacks=listed, verbose=0)
        assert 0 < int(scaler.iterations.numpy()) < 9
        return state(model)

    assert trained(diagnose := Diagnose()) == trained()
    assert diagnose.report is None


@pytest.mark.compiled("4")
@pytest.mark.parametrize("steps", [1, 4])
def test_beside_skipping_it_records_the_first_events_and_changes_nothing(steps):
    def trained(*listed):
        model = noisy(SkipNonFinite("adam"), steps_per_execution=steps)
        return fit(model, spoilt(5, 10, 30, 45), callbacks.LogSteps(), *listed, epochs=2)

    found, events = trained(diagnose := Diagnose(max_events=5))
    assert found == trained()[0]
    assert events == [("diagnosed", step) for step in (1, 1, 5, 8, 9)]
    assert (diagnose.report.step, diagnose.report.rows) == (1, [1])


@pytest.mark.compiled("False")
@pytest.mark.parametrize("is_past_the_limit", [False, True])
def test_it_raises_for_an_update_that_skipping_lets_through(is_past_the_limit):
    (model := keras.Sequential([keras.Input((4,)), layers.Dense(2, name="head")])).compile(
        SkipNonFinite("adam"), "mae"
    )
    x = spoilt(20, value=1e25)
    x[0] = np.nan if is_past_the_limit else x[0]
    with pytest.raises(
        FloatingPointError, match=r"kernel_velocity is not, at a learning rate of 0.001"
    ):
        fit(model, x, diagnose := Diagnose(max_events=1))
    assert (diagnose.report.step, diagnose.report.stage) == (5 - is_past_the_limit, "update")


@pytest.mark.compiled("1")
@pytest.mark.parametrize("steps", [1, 4])
def test_beside_rollback_it_records_each_divergence_once_and_resumes_exactly(steps, tmp_path):
    def trained(*listed):
        return fit(
            noisy(steps_per_execution=steps), spoilt(17, 26, 41), Rollback(4, spike=None), *listed
        )

    expected, events = trained(Diagnose())
    assert events == [("diagnosed", 4), ("rolled_back", 4), ("diagnosed", 6), ("rolled_back", 4)]
    assert trained()[0] == expected
    stop = 6 if steps == 1 else 2  # Between the divergence and its check.
    assert in_jobs(lambda job: trained(Diagnose(), job, Resume(tmp_path)), stop)[0] == (
        expected,
        events,
    )


@pytest.mark.only("torch", "tensorflow", reason="JAX would only compile the same again")
def test_it_can_join_and_leave_a_resumed_run_and_no_checkpoint_is_harmed(tmp_path):
    def stream(bad):
        for start in range(0, 44, 4):
            yield spoilt(*bad)[start : start + 4], Y[start : start + 4]

    def trained(bad, *listed):
        model = noisy(steps_per_execution=2)
        kerasx.fit(model, stream(bad), shuffle=False, callbacks=listed, verbose=0)
        return state(model)

    def resume():
        return Resume(tmp_path / "run", every_steps=1, keep=20)

    saver = keras.callbacks.ModelCheckpoint(
        tmp_path / "a.weights.h5", save_weights_only=True, save_freq=1
    )
    with pytest.raises(SystemExit):
        trained([30], Terminate(2), resume())
    with pytest.raises(FloatingPointError, match=r"Step 7, in epoch 1, .* x holds NaN"):
        trained([30], saver, Diagnose(), resume())
    (model := noisy()).optimizer.build(model.trainable_weights)
    model.load_weights(saver.filepath)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert trained([], resume()) == trained([])


@pytest.mark.compiled("own_order")
@pytest.mark.parametrize("how", ["own_order", "bagging"])
def test_in_an_ensemble_the_member_is_named(how):
    model = ensemble(**{how: True})
    member, diagnose = model.members[2], Diagnose()
    member.get_layer("head").kernel.assign(np.full((8, 2), 3e38, "float32"))
    member.get_layer("hidden").bias.assign(np.full(8, 100, "float32"))
    with pytest.raises(FloatingPointError, match=f"output of '{member.name}/head' holds inf"):
        fit(model, X[:44], diagnose, shuffle=True)
    assert (diagnose.report.step, diagnose.report.rows) == (0, [0, 1, 2, 3])


class Pair(kerasx.Trainer):
    def compute_objectives(self, x, step):
        if step.phase == "late":
            return {"second": ops.sqrt(ops.abs(self.networks["second"](x)))}
        return {name: network(x) ** 2 for name, network in self.networks.items()}


def test_a_trainers_earlier_phase_is_undone_too():
    def pair():
        model = Pair(
            {
                n: layers.Dense(1, use_bias=False, kernel_initializer="ones", name=n)
                for n in ("first", "second")
            }
        )
        model.compile(
            {"first": "adam", "second": "adam"}, ["first", kerasx.Phase("second", name="late")]
        )
        return model

    fit(expected := pair(), X[:8])
    assert failure(model := pair(), spoilt(9, value=0)) == (2, "gradient", "second", [1])
    assert state(model) == state(expected)


@pytest.mark.only("torch", reason="no backend has a part in it")
def test_a_second_fit_forgets_the_error_and_follows_a_new_optimizer():
    model, diagnose = noisy(), Diagnose()
    with pytest.raises(FloatingPointError):
        fit(model, spoilt(13), diagnose)
    assert pickle.loads(pickle.dumps(diagnose)).report.rows == [1]
    fit(model, X, diagnose, initial_epoch=1, epochs=2)
    assert diagnose.report is None
    again = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: batch == 2 and model.compile("adagrad", "mse")
    )
    assert failure(model, spoilt(20), again) == (3, "input", None, [0])
    assert all(np.isfinite(array).all() for array in values(model.optimizer.variables))


@pytest.mark.only("torch", reason="a compiled step would not see the count")
@pytest.mark.parametrize("steps", [1, 4])
def test_a_fault_that_does_not_come_again_is_reported_as_that(steps):
    factors = iter([1.0, np.nan, *[1.0] * 20])
    model = noisy(
        middle=[layers.Lambda(lambda x: x if x.is_meta else x * next(factors))],
        steps_per_execution=steps,
    )
    with pytest.raises(FloatingPointError, match=r"shows in 'loss', and .*(again|second time)"):
        fit(model, X, diagnose := Diagnose())
    assert diagnose.report.step == int(model.optimizer.iterations.numpy()) == (steps == 1)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@pytest.mark.only("tensorflow", "jax")
@pytest.mark.parametrize("cls", [keras.Model, kerasx.Model])
def test_on_two_replicas_rows_count_in_the_whole_batch(cls, request):
    is_jax = BACKEND == "jax"
    strategy = keras.distribution.DataParallel() if is_jax else request.getfixturevalue("mirrored")

    def network():
        root = apply(lambda x: ops.sqrt(x + 10), "root")
        middle = [root, layers.BatchNormalization(), layers.Dropout(0.2, seed=1)]
        inputs = keras.Input((4,))
        model = seeded(cls(inputs, keras.Sequential([*middle, layers.Dense(2)])(inputs)), 0)
        model.compile("adam", "mse", steps_per_execution=1 if cls is keras.Model else 2)
        return model

    with strategy.scope():
        fit(expected := network(), X[:12])
        model, x = network(), spoilt(15, value=-20)
        assert failure(model, x) == (3, "layer", "root", [3])
        assert state(model) == state(expected)
        with pytest.raises(FloatingPointError, match=r"x holds NaN.* Rows of the batch: 0, 2"):
            fit(model, x := spoilt(4, 6), diagnose := Diagnose())
    np.testing.assert_equal(diagnose.report.batch, (x[4:8], Y[4:8]))


@pytest.mark.only("jax")
def test_the_global_seed_may_be_on_other_devices_than_the_model():
    keras.backend.clear_session(free_memory=False)
    with keras.distribution.DataParallel().scope():
        keras.random.normal((2,))
    assert failure(noisy(), spoilt(5))[:2] == (1, "input")
    keras.backend.clear_session(free_memory=False)


def test_what_it_cannot_replay_is_refused_before_training():
    with pytest.raises(ValueError, match="`max_events` must be"):
        Diagnose(max_events=0)
    model = noisy()
    with pytest.raises(ValueError, match="only one Diagnose"):
        fit(model, X, Diagnose(), Diagnose())
    with pytest.raises(ValueError, match="Diagnose acts between the steps of `fit`"):
        keras.callbacks.CallbackList([Diagnose()], model=model).on_train_begin()
    with pytest.raises(ValueError, match="Diagnose acts between the steps of `fit`"):
        fit(ensemble(), X, lambda: [Diagnose()])
    assert int(model.optimizer.iterations.numpy()) == 0


@pytest.mark.only("tensorflow")
def test_a_train_function_that_reads_its_own_batches_is_refused():
    class OwnFunction(keras.Model):
        def make_train_function(self, force=False):
            return super().make_train_function(force)

    with pytest.raises(ValueError, match="its own `make_train_function`"):
        fit(noisy(cls=OwnFunction), X, Diagnose())


@pytest.mark.only("torch", reason="tests a command, and torch compiles nothing")
def test_the_command_prints_the_cost():
    small = ["--rounds=2", "--round_steps=1", "--length=8", "--width=8", "--blocks=1"]
    assert "CPU time with Diagnose: " in warm.python("-m", "benchmarks.diagnose", *small).stdout


def test_alone_it_leaves_the_order_of_the_batches_to_keras():
    def trained(*listed):
        keras.utils.set_random_seed(0)
        model = mlp()
        model.compile("sgd", "mse")
        model.fit(X, Y, 8, 2, 0, list(listed))
        return state(model)

    assert trained(Diagnose()) == trained()


def test_a_metric_that_is_named_like_a_loss_is_no_fault():
    class Own(keras.Model):
        def train_step(self, *args):
            return super().train_step(*args)

    def log_loss(y, output):
        return ops.log(-ops.abs(y))

    model = mlp(Own)
    model.compile("sgd", "mse", metrics=[log_loss])
    history = model.fit(X, Y, 8, 1, 0, [diagnose := Diagnose()]).history
    assert (diagnose.report, np.isnan(history["log_loss"][0])) == (None, True)


def test_rows_that_the_model_fills_in_are_not_blamed_though_batch_norm_spreads_the_fault():
    x = X.copy()
    x[[0, 3], 0] = x[2, 2] = np.nan
    fill = layers.Lambda(lambda x: ops.concatenate([ops.nan_to_num(x[:, :1]), x[:, 1:]], 1))
    model = keras.Sequential(
        [keras.Input((4,)), fill, layers.BatchNormalization(), layers.Dense(2)]
    )
    model.compile("sgd", "mse")
    with pytest.raises(FloatingPointError):
        fit(model, x, diagnose := Diagnose())
    assert (diagnose.report.stage, diagnose.report.rows) == ("input", [2])
