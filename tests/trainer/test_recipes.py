import ast
import contextlib

import keras
import numpy as np
import pytest
from keras import layers

import kerasx
from kerasx import callbacks
from tests.helpers import BACKEND, assert_same_logs, assert_same_weights, in_jobs, outcome
from tests.trainer import by_hand
from tests.trainer.recipes import CLASSES, RECIPES, SOURCES, flat, weights_of

each_recipe = pytest.mark.parametrize("name", RECIPES)


def fit(model, recipe, epochs=2, **arguments):
    arguments |= {"batch_size": 4, "epochs": epochs, "shuffle": False, "verbose": 0}
    return model.fit(*recipe.data, **arguments).history


def validation(recipe):
    return {"validation_data": recipe.data if len(recipe.data) > 1 else recipe.data[0]}


def with_state():
    return [layers.BatchNormalization(), layers.Dropout(0.3)]


@each_recipe
def test_it_is_short_and_uses_public_names(name):
    node = SOURCES[name]
    docstring = 2 * bool(ast.get_docstring(node))  # With its blank line.
    assert node.end_lineno - node.lineno + 1 + len(node.decorator_list) - docstring <= 25
    used = {part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute)}
    assert {attribute for attribute in used if attribute.startswith("_")} <= {"__init__"}


@pytest.mark.compiled("Pix2Pix", "CycleGAN", "VaeGan")
@each_recipe
def test_it_matches_a_loop_by_hand(name):
    recipe = RECIPES[name]
    model = recipe.compiled()
    start, batches = weights_of(model), list(recipe.batches(4)) * 2
    expected, seen = by_hand.train(
        recipe.by_hand, start, lambda _: enumerate(recipe.plan), batches, model.seed
    )
    history = fit(model, recipe)
    assert_same_weights(flat(weights_of(model)), flat(expected), 2e-5)
    for network, updates in filter(lambda item: item[1], seen.items()):
        losses, sizes = np.reshape(np.transpose(updates), (2, 2, -1))
        means = np.average(losses, axis=1, weights=sizes)
        np.testing.assert_allclose(history[f"{network}_loss"], means, rtol=1e-4)
        assert np.abs(expected[network][0] - start[network][0]).max() > 1e-3


@pytest.mark.only("tensorflow", "jax", reason="has one device")
@pytest.mark.compiled("VaeGan")
@each_recipe
def test_two_replicas_equal_one(name, request):
    if BACKEND == "jax":  # It takes only batches that divide evenly.
        two = keras.distribution.DataParallel(devices=keras.distribution.list_devices())
        data = keras.tree.map_structure(lambda x: x[:12], RECIPES[name].data)
        recipe = RECIPES[name]._replace(data=data)
    else:  # The last batch leaves one replica empty.
        two, recipe = request.getfixturevalue("mirrored"), RECIPES[name]
    results = []
    for scope in (contextlib.nullcontext(), two.scope()):
        with scope:
            model = recipe.compiled()
            results.append((fit(model, recipe, **validation(recipe)), model.get_weights()))
    assert_same_logs(results[0][0], results[1][0])
    assert_same_weights(results[0][1], results[1][1])


@pytest.mark.compiled("DomainAdversarial")
@each_recipe
def test_it_resumes_exactly_in_mid_epoch(name, tmp_path):
    recipe = RECIPES[name]

    def script(*extra):
        keras.utils.set_random_seed(0)
        model = recipe.compiled(with_state, lambda: keras.optimizers.Adam(0.01))
        listed = [callbacks.ExponentialDecay(1.1), callbacks.PolyakAveraging(), *extra]
        data = kerasx.data.batches(recipe.data, 4)
        model.fit(data, epochs=3, callbacks=listed, verbose=0, **validation(recipe))
        return outcome(model)

    assert in_jobs(lambda job: script(callbacks.Resume(tmp_path), job), 6) == (script(), 12)


@pytest.mark.compiled("Distiller")
@each_recipe
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_saved_trainer_trains_on_as_if_never_saved(name, tmp_path):
    recipe = RECIPES[name]
    model = recipe.compiled(lambda: [layers.BatchNormalization()])
    fit(model, recipe, 1)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {name: CLASSES[name]})
    assert_same_logs(fit(loaded, recipe, 1), fit(model, recipe, 1), 1e-6)
    assert_same_weights(loaded, model, 1e-6)


@pytest.mark.compiled("mixed_float16-Pix2Pix", "mixed_bfloat16-Distiller")
@each_recipe
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_stays_near_float32(name, policy):
    recipe = RECIPES[name]
    expected = fit(recipe.compiled(), recipe, 1)
    keras.mixed_precision.set_global_policy(policy)

    def scaled():  # The usual first scale would overflow, and skip steps.
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01, 0.5), 8.0)

    found = fit(recipe.compiled(optimizer=scaled), recipe, 1)
    losses = [{k: v for k, v in logs.items() if k.endswith("loss")} for logs in (found, expected)]
    assert_same_logs(*losses, 0.03)
