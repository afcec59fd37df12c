"""Which way `mode="auto"` takes a metric to be better."""

import keras
import numpy as np
import pytest

from kerasx import callbacks
from kerasx.runs.direction import is_better_when_higher
from tests.helpers import OLD_KERAS, Scores, count, counter, w

LOWER = """loss val_loss test_mae val_nll val_logloss log_loss val_negative_log_likelihood
neg_log_likelihood NegativeLogLikelihood neg_loglik negative_marginal_log_likelihood
negative_log_likelihood_loss iou_loss non_saturating_loss member_0_loss frechet_distance
error_at_recall scale_loss loss_d negative_sampling_loss inverse_model_loss"""
HIGHER = """val_accuracy val_auc_1 f1_score parzen_log_likelihood loglikelihood accuracy_top5
error_detection_accuracy val_distance_head_r2 cosine_similarity precision_at_recall"""
UNKNOWN = """bleu val_neg_mse neg_log_loss negative_accuracy one_minus_auc inverse_perplexity
neg_nll 1-auc negative_class_likelihood accuracy_drop val_accuracy_gap accuracy_std loss_reduction
loss_scale likelihood_ratio negative_log_likelihood_gap false_alarms_at_recall"""


def stopping(name):
    return callbacks.PatienceStopping(0.01, 3, restore_best_weights=True, monitor=name)


@pytest.mark.parametrize(("names", "higher"), [(LOWER, False), (HIGHER, True), (UNKNOWN, None)])
def test_by_name(names, higher):
    model = keras.Model()
    found = {name: is_better_when_higher(name, model) for name in names.split()}
    assert found == dict.fromkeys(found, higher)


def test_a_negative_log_likelihood_is_minimised():
    model, name = counter(), "val_negative_log_likelihood"
    count(model, [Scores([2, 3, 1], name), stopping(name)], 3)
    assert w(model) == 3


def test_a_compiled_metric_does_not_speak_for_its_negative():
    with pytest.raises(ValueError, match=r"'neg_mae'.*mode='min' or mode='max'"):
        count(counter(metrics=["mae"]), [Scores([1], "neg_mae"), stopping("neg_mae")], 1)


def test_only_a_stock_metric_is_believed_against_its_name():
    class Negated(keras.metrics.MeanAbsoluteError):
        def result(self):
            return -super().result()

    likelihood = keras.metrics.CosineSimilarity(name="log_likelihood")
    stock = keras.metrics.MeanAbsoluteError(name="negative_error")
    model = counter(metrics=[Negated(name="neg_mae"), stock, likelihood])
    count(model, [], 1)
    assert is_better_when_higher("val_neg_mae", model) is None
    assert is_better_when_higher("val_negative_error", model) is False
    assert is_better_when_higher("val_negative_log_likelihood", model) is False


@pytest.mark.parametrize("as_dict", [False, True])
def test_the_name_of_an_output_says_nothing(as_dict):
    if as_dict and OLD_KERAS:
        pytest.skip("earlier Keras matches metrics to the names of layers, not to a dict's keys")

    def bleu(y, predicted):
        return y

    x, names = keras.Input((1,)), ("error", "negative")
    outputs = {name: keras.layers.Dense(1, name=None if as_dict else name)(x) for name in names}
    model = keras.Model(x, outputs if as_dict else list(outputs.values()))
    metrics = {"error": [bleu, "accuracy"], "negative": ["mae", "accuracy"]}
    model.compile("sgd", dict.fromkeys(names, "mse") if as_dict else ["mse"] * 2, metrics=metrics)
    ones = np.ones((1, 1))
    y = dict.fromkeys(names, ones) if as_dict else [ones] * 2
    logs = model.fit(ones, y, verbose=0).history
    assert {name: is_better_when_higher(f"val_{name}", model) for name in logs} == {
        **dict.fromkeys(["loss", "error_loss", "negative_loss", "negative_mae"], False),
        **dict.fromkeys(["error_accuracy", "negative_accuracy"], True),
        "error_bleu": None,
    }
