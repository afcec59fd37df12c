"""Patience, best checkpoints, further data sets and the guard."""

import math

import keras
import numpy as np
import pytest

from kerasx import callbacks, gan
from tests.helpers import OLD_KERAS, Scores, count, counter, mlp, ones, regression, w


def patient(patience=3, **arguments):
    return callbacks.PatienceStopping(0.01, patience, restore_best_weights=True, **arguments)


def test_nan_is_never_best():
    model = counter()
    history = count(model, [Scores([math.nan, 0.5, 0.4, 0.3, 0.2, 0.1]), patient()], 6)
    assert (len(history["loss"]), w(model)) == (6, 6)


def test_best_weights_are_restored_when_the_epochs_run_out():
    model, stopping = counter(), patient(10)
    count(model, [stopping, Scores([3, 1, 2, 2])], 4)
    assert (w(model), stopping.best_epoch, stopping.stopped_epoch) == (2, 2, None)


def test_patience_counts_validations():
    model = counter(keras.optimizers.SGD(0.0))
    assert len(count(model, [patient()], 20, validate=True, validation_freq=2)["loss"]) == 6


def test_only_validated_epochs_are_saved(tmp_path, recwarn):
    model = counter(keras.optimizers.SGD(-1.0))
    best = callbacks.SaveBest(tmp_path / "best.keras")
    history = count(model, [best], 5, validate=True, validation_freq=2)
    assert history["val_loss"] == [2, 4]
    assert keras.saving.load_model(best.filepath).evaluate(*ones(), verbose=0) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["best.keras"]
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def test_infinity_is_never_saved(tmp_path):
    best = callbacks.SaveBest(tmp_path / "new" / "{epoch}-{val_loss:.0f}.weights.h5")
    count(counter(), [Scores([math.nan, 5, -math.inf, 4]), best], 4)
    assert sorted(p.name for p in (tmp_path / "new").iterdir()) == [
        "2-5.weights.h5",
        "4-4.weights.h5",
    ]


def test_a_failed_save_leaves_the_last_best(tmp_path):
    class Failing(keras.layers.Identity):
        def save_own_variables(self, store):
            if w(model) > 1:
                raise OSError("disk full")

    model = keras.Sequential([keras.Input((1,)), counter(), Failing()])
    model.compile(keras.optimizers.SGD(1.0), counter().loss)
    path = tmp_path / "best.weights.h5"
    with pytest.raises(OSError, match="disk full"):
        count(model, [Scores([2, 1]), callbacks.SaveBest(path)], 2)
    model.load_weights(path)
    assert (w(model), list(tmp_path.iterdir())) == (1, [path])


@pytest.mark.parametrize(("name", "epochs"), [("val_los", 2), ("los", 1)])
def test_a_misspelt_metric_raises_at_the_first_epoch_that_should_have_it(name, epochs):
    model = counter()
    with pytest.raises(ValueError, match=f"learning_rate, loss.*monitor='{name}'"):
        count(model, [patient(monitor=name)], 5, validate=True, validation_freq=2)
    assert w(model) == epochs


def test_a_validation_metric_without_validation_raises_before_training():
    model = counter()
    with pytest.raises(ValueError, match="no validation data"):
        count(model, [callbacks.ReduceLROnPlateau()], 1)
    assert w(model) == 0


def test_a_gan_is_told_that_it_has_no_val_loss(tmp_path):
    model = gan.AlternatingGAN(mlp(outputs=4), mlp(outputs=1), 4)
    model.compile("sgd", "sgd")
    with pytest.raises(ValueError, match="a GAN logs no 'val_loss'"):
        model.fit(regression()[0], callbacks=[callbacks.SaveBest(tmp_path / "a.keras")], verbose=0)


def test_a_fit_that_has_saved_no_best_model_says_so(tmp_path):
    with pytest.warns(UserWarning, match="saved nothing .* 'val_loss' was NaN or infinite"):
        count(
            counter(), [Scores([math.nan, math.inf]), callbacks.SaveBest(tmp_path / "a.keras")], 2
        )


def test_an_unwritable_path_raises_before_training(tmp_path):
    (tmp_path / "file").touch()
    model = counter()
    with pytest.raises(ValueError, match="can be written"):
        count(model, [callbacks.SaveBest(tmp_path / "file" / "a.keras", "loss")], 1)
    assert w(model) == 0


@pytest.mark.parametrize(("name", "best"), [("val_accuracy", 2), ("test_mae", 1), ("val_auc_1", 2)])
def test_direction_is_told_from_the_name(name, best):
    model = counter()
    count(model, [Scores([1, 3, 2], name), patient(monitor=name)], 3)
    assert w(model) == best


def test_direction_is_told_from_the_metric():
    model = counter(metrics=[keras.metrics.MeanAbsoluteError(name="gap")])
    count(model, [patient(monitor="val_gap")], 3, validate=True)
    assert w(model) == 1


def test_an_unknown_direction_is_not_guessed():
    with pytest.raises(ValueError, match="mode='min' or mode='max'"):
        count(counter(), [Scores([1], "bleu"), patient(monitor="bleu")], 1)


def test_a_metric_must_be_one_number():
    with pytest.raises(ValueError, match="one number"):
        count(counter(), [Scores([np.ones(2)]), patient()], 1)


def test_further_data_sets_can_be_monitored_in_any_order():
    model, (x, y) = counter(), ones()
    listed = [
        patient(monitor="flipped_loss"),
        callbacks.Evaluate({"flipped": (-x, y)}, every_epochs=2),
    ]
    history = count(model, listed, 10, validate=True)
    assert (history["flipped_loss"], w(model)) == ([2, 4, 6], 2)
    assert history["val_loss"] == [-1, -2, -3, -4, -5, -6]


def test_the_guard_names_the_weight_before_a_checkpoint_is_written(tmp_path):
    model, (x, y) = mlp(), regression()
    model.compile("sgd", "mse")
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "a.keras")
    with pytest.raises(FloatingPointError, match=r"epoch 1.*hidden/kernel"):
        model.fit(
            x, y * np.inf, callbacks=[checkpoint, callbacks.TerminateOnNonFinite()], verbose=0
        )
    assert not list(tmp_path.iterdir())


def test_a_model_with_non_finite_weights_is_refused():
    model = counter()
    model.set_weights([np.full((1, 1), np.nan)])
    with pytest.raises(ValueError, match=r"NaN or infinity in dense\S*/kernel"):
        count(model, [callbacks.PolyakAveraging()], 1)
    assert int(model.optimizer.iterations.numpy()) == 0


def test_evaluating_before_training_and_for_a_few_steps(tmp_path):
    x = np.arange(1, 7, dtype="float32")[:, None]
    for epochs in (1, 2):  # The resumed run keeps the first results.
        model = counter(steps_per_execution=1 if OLD_KERAS else 3)
        model.set_weights([np.full((1, 1), 10)])
        look = callbacks.Evaluate({"few": (x, x)}, 2, steps=2, before_training=True)
        history = count(model, [look, callbacks.Resume(tmp_path)], epochs)
        assert look.initial_logs == {"few_loss": -25}
    assert history["few_loss"] == [-27.5, -30]
