"""kerasx's dependence on what Keras does not promise.

Each test takes one thing out of Keras, as a later release might, and expects an error that names
the feature and the version.
"""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras.optimizers import SGD
from keras.src.backend.common import masking
from keras.src.losses import loss as loss_module
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.random import seed_generator
from keras.src.saving import saving_lib
from keras.src.trainers.compile_utils import CompileLoss

import kerasx
from kerasx import callbacks
from kerasx._keras import guard, iterators, jax_arrays, losses, models, optimizers
from kerasx._keras.fit import BUILD_METHODS, flush_summaries
from kerasx._keras.iterators import around_placing_batches, batch_spec
from kerasx._keras.seeds import global_seed_state
from kerasx.ensemble import Ensemble
from kerasx.optimizers import LARS, Cautious, RAdam
from tests import warm
from tests.helpers import BACKEND, count, counter, mlp, ones, regression, w

PACKAGE = Path(kerasx.__file__).parent
SOURCES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
PRIVATE_NAMES = {
    *("_all_reduce_sum_gradients", "_apply_weight_decay", "_backend_update_step"),
    *("_backend_increment_gradient_accumulators", "_backend_maybe_overwrite_model_variables"),
    *("_overwrite_model_variables_with_average_value", "_get_current_learning_rate"),
    *("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern", "_learning_rate"),
    *("_trainable_variables", "_compile_config", "_compile_loss"),
    *("_flat_losses", "_direction", "_flatten_layers", "_keras_history", "_losses", "_value"),
    *("_get_state_sharding_spec", "_maybe_symbolic_build", "_symbolic_build"),
    *("_distributed_dataset", "_epoch", "_value_specs", "_model_variables_moving_average"),
    *("_use_weight_decay", "_iterations", "_get_variable_index", "_parallel_update_step"),
    *("_u_product", "_inbound_nodes", "_initial_epoch", "_load_state", "_purge_model_variables"),
    *("_record_training_state_sharding_spec", "_eval_epoch_iterator", "_use_cached_eval_dataset"),
    *("_data_to_jax_arrays_on_devices", "_distribute_data", "_should_trace", "_writers"),
}
PRIVATE_IN_TORCH = {"_version"}  # Without it, steps only wait for the device more often.


def nodes(inside):
    for path, tree in SOURCES.items():
        if (path.parent.name == "_keras") == inside:
            yield from ast.walk(tree)


def foreign_names(inside):
    """The private names that are read, patched or spelt out, and that kerasx does not define."""
    used, own = (
        set(),
        {
            "_replace",
            "_asdict",
            "_kerasx_by_example",
            "_optimizer",
            "_loss",
            "_from",
            "_member_",
            "_inputs",
            "_batches",
            "_step",
            "_function",
            "_counts_updates",
        },
    )
    for node in nodes(inside):
        used.add(getattr(node, "attr", None) or getattr(node, "arg", None))
        used.add(node.value if isinstance(node, ast.Constant) else None)
        if isinstance(node, ast.FunctionDef | ast.Name):
            own.add(getattr(node, "name", None) or node.id)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            own.add(node.attr)
    own -= {"_apply_weight_decay", "_backend_update_step"}  # Keras's, which kerasx overrides.
    return {n for n in used - own if isinstance(n, str) and re.fullmatch(r"_[a-z][a-z_]+", n)}


def test_private_names_are_few_and_in_one_package():
    assert foreign_names(inside=True) == PRIVATE_NAMES | PRIVATE_IN_TORCH
    assert not foreign_names(inside=False)
    assert len(PRIVATE_NAMES) <= 42


def test_no_frame_is_read_and_no_module_is_searched_for():
    for path in SOURCES:
        text = path.read_text()
        assert not re.search(
            r"_getframe|currentframe|f_locals|walk_stack|inspect\.stack|sys\.modules", text
        )
        assert path.parent.name == "_keras" or not re.search(r"keras\.src|tensorflow\.python", text)


def refused(feature):
    return pytest.raises(RuntimeError, match=f"kerasx cannot {feature}.* Keras {keras.__version__}")


def remove(monkeypatch, owner, name):
    """Takes an attribute from an object, or from every class in its line that has it."""
    for holder in (owner, *getattr(owner, "__mro__", ())):
        if isinstance(holder, type) and name in vars(holder):
            monkeypatch.delattr(holder, name)
        elif name in vars(holder):
            monkeypatch.delitem(vars(holder), name)


def test_a_rate_hook_that_keras_no_longer_calls(monkeypatch):
    getter = property(BaseOptimizer._get_current_learning_rate, BaseOptimizer.learning_rate.fset)
    monkeypatch.setattr(BaseOptimizer, "learning_rate", getter)
    with refused("set the learning rate of SGD"):
        count(model := counter(), [callbacks.ExponentialDecay(2.0)], 2)
    assert w(model) == 0
    with refused("set the learning rate of SGD"):
        kerasx.find_learning_rate(counter(), ones(), verbose=0)
    rate = kerasx.schedules.ExponentialLR(1.0, 0.5)
    with refused("set the learning rate of SGD"):
        count(counter(SGD(rate, gradient_accumulation_steps=2), kerasx.Model), [], 1)
    assert count(counter(), [callbacks.TerminateOnNonFinite()], 2)["loss"] == [0, -1]


def test_build_methods_that_are_gone(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "kerasx._keras.fit.BUILD_METHODS", tuple(f"{n}_gone" for n in BUILD_METHODS)
    )
    with refused("build a model"):
        count(counter(), [callbacks.Resume(tmp_path)], 1)


def test_summary_writers_that_are_gone():
    with refused("keep TensorBoard's summaries"):
        flush_summaries(keras.callbacks.Callback())


def test_an_epoch_iterator_that_is_gone(monkeypatch):
    monkeypatch.setitem(iterators.CLASSES, BACKEND, "Gone")
    with refused("read the data"):
        count(counter(cls=kerasx.Model), [], 1)


def test_an_argument_of_fit_that_the_loop_does_not_know(monkeypatch):
    monkeypatch.setattr("kerasx.loop.preparing._KNOWN_ARGUMENTS", {"x", "y"})
    with refused("run `fit`"):
        count(counter(cls=kerasx.Model), [], 1)


def test_a_list_of_losses_that_keras_no_longer_reads(monkeypatch):
    call = CompileLoss.call

    def from_its_own_list(self, *args):
        if not self.built:
            self.build(*args[:2])
        self._flat_losses = vars(self).setdefault("first", list(self._flat_losses))
        return call(self, *args)

    monkeypatch.setattr(CompileLoss, "call", from_its_own_list)
    with refused("weight the loss"):
        counter(cls=kerasx.Model)
    with refused("weight the loss"):
        count(counter(), [callbacks.Anneal("loss_weights.0", 0.5)], 1)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("change", ["summing", "scaling", "added losses"])
def test_replica_hooks_that_keras_no_longer_calls(change, monkeypatch):
    if change == "summing":
        summed, apply = keras.Optimizer._all_reduce_sum_gradients, BaseOptimizer.apply

        def summing(self, grads, variables):
            pairs = summed(self, list(zip(grads, variables, strict=True)))
            apply(self, [grad for grad, _ in pairs], variables)

        monkeypatch.setattr(BaseOptimizer, "apply", summing)
    elif change == "scaling":
        reduce = loss_module.reduce_values
        monkeypatch.setattr(loss_module, "reduce_values", lambda *a, **k: reduce(*a, **k) / 2)
    else:
        monkeypatch.setattr(keras.Layer, "losses", property(lambda self: [keras.ops.ones(())]))
    with kerasx.distribute.get_strategy("mirrored").scope():
        model = counter(cls=kerasx.Model)
    with refused("train on several replicas"):
        count(model, [], 1, batch_size=2)
    assert w(model) == 0


@pytest.mark.only("jax")
def test_an_array_that_a_variable_no_longer_shows(monkeypatch):
    monkeypatch.setattr(jax_arrays, "set_arrays", lambda variables, values: None)
    with refused("add to the compiled step"):
        count(counter(), [callbacks.PolyakAveraging()], 1)


def test_an_update_that_keras_makes_elsewhere(monkeypatch):
    def apply(self, grads, variables):
        self.build(variables)
        self.update_step(grads[0], variables[0], self.learning_rate)

    monkeypatch.setattr(BaseOptimizer, "apply", apply)
    for optimizer, feature in ((RAdam(), "update with RAdam"), (Cautious(SGD()), "change an")):
        with refused(feature):
            optimizer.apply([keras.ops.ones(())], [keras.Variable(0.0)])


def test_exclusions_that_are_kept_elsewhere(monkeypatch):
    monkeypatch.setattr(BaseOptimizer, "exclude_from_weight_decay", lambda *a, **k: None)
    with refused("copy an optimizer"):
        Ensemble([mlp()]).compile(SGD(), "mse")


@pytest.mark.only("tensorflow")
def test_a_shuffle_counter_that_is_gone(monkeypatch, tmp_path):
    (model := mlp()).compile("sgd", "mse")
    monkeypatch.setattr("kerasx._keras.iterators.shuffles", lambda iterator: None)
    with pytest.warns(UserWarning, match=f"Keras {keras.__version__} shuffles arrays"):
        model.fit(*regression(), 8, 1, 0, [callbacks.Resume(tmp_path)])


def test_a_direction_that_is_gone_is_not_guessed():
    metric = keras.metrics.MeanAbsoluteError(name="gap")
    del metric._direction
    with pytest.raises(ValueError, match="mode='min' or mode='max'"):
        count(counter(metrics=[metric]), [callbacks.PatienceStopping(0, 2, monitor="gap")], 1)


def under_data_parallel(model):
    with keras.distribution.DataParallel().scope():
        jax_arrays.sharding_also(model, [])


class PerReplicaSpec:
    pass


# What is taken away, from what, and a use that needs it.
READS = {
    "_flatten_layers": (lambda m: keras.Layer, models.all_layers),
    "_keras_history": (lambda m: m.outputs[0], models.last_activations),
    "_compile_config": (lambda m: m, lambda m: Ensemble([m]).compile()),
    "_compile_loss": (lambda m: m, losses.names),
    "_losses": (lambda m: m, lambda m: models.keeping_added_losses(m).__enter__()),
    "_learning_rate": (lambda m: m.optimizer, lambda m: optimizers.clone(m.optimizer)),
    "_trainable_variables": (
        lambda m: m.optimizer,
        lambda m: optimizers.trained_variables(m.optimizer),
    ),
    "_use_weight_decay": (
        lambda m: keras.Optimizer,
        lambda m: LARS(weight_decay=0.1).apply([keras.ops.ones((1, 1))], m.weights),
    ),
    "_model_variables_moving_average": (
        lambda m: (m.compile(SGD(use_ema=True)), m.optimizer.build(m.weights), m.optimizer)[-1],
        lambda m: optimizers.moving_averages(m.optimizer),
    ),
    "_symbolic_build": (lambda m: keras.Model, lambda m: models.build(m, ones())),
    "_value": (lambda m: m.weights[0], lambda m: jax_arrays.holding(m.weights, [0]).__enter__()),
    "global_seed_generator": (lambda m: seed_generator, lambda m: global_seed_state()),
    "get_keras_mask": (lambda m: masking, lambda m: Ensemble([m])(np.ones((1, 1)))),
    "get_attr_skipset": (lambda m: saving_lib, lambda m: optimizers.prepare_saving()),
}
if BACKEND == "jax":
    if not hasattr(keras.Model, "_record_training_state_sharding_spec"):  # Else it is not read.
        READS["_get_state_sharding_spec"] = (lambda m: keras.Model, under_data_parallel)
    READS["distribute_data_input"] = (
        lambda m: importlib.import_module("keras.src.backend.jax.distribution_lib"),
        lambda m: around_placing_batches(None),
    )


@pytest.mark.parametrize("name", READS)
def test_a_name_that_is_gone(name, monkeypatch):
    model, (owner, use) = counter(), READS[name]
    remove(monkeypatch, owner(model), name)
    with refused(""):
        use(model)


def test_data_that_no_longer_shows_its_shapes():
    for arguments in ({"iterator": object()}, {"batch": [PerReplicaSpec()]}):
        with refused(""):
            batch_spec(**arguments)


def test_a_module_that_is_gone(monkeypatch):
    monkeypatch.setitem(sys.modules, masking.__name__, None)
    with refused("pass masks on"):
        Ensemble([counter()])(np.ones((1, 1)))


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


CHANGED_KERAS = """
import sys, keras, numpy as np
keras.__version__ = "3.99.0"
for name in ("backend.common.masking", "saving.saving_lib", "random.seed_generator"):
    sys.modules[f"keras.src.{name}"] = None
for name in ("fit", "evaluate", "predict"):  # Without the traceback filter.
    setattr(keras.Model, name, getattr(keras.Model, name).__wrapped__)
    setattr(keras.Model.__mro__[1], name, getattr(keras.Model, name))
new, keras.Model.__new__ = keras.Model.__new__, None
import kerasx
keras.Model.__new__ = new
from tests.helpers import count, counter, w
for _ in range(2):
    count(model := counter(), [kerasx.callbacks.PolyakAveraging()], 3)
assert w(model) == 2
kerasx.Model(model.inputs, model.outputs)
"""


def test_a_changed_keras_can_be_imported_and_is_warned_of_once(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])
    _, printed = run("-W", "always::UserWarning", "-c", CHANGED_KERAS)
    assert printed.count("UserWarning: Keras 3.99.0 is newer") == 1
    assert "python -m kerasx.check" in printed
    assert "kerasx cannot make a model from inputs and outputs on Keras 3.99.0" in printed


def test_the_newest_tested_keras_is_the_one_in_the_manual():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text()
    assert re.search(r"\| Keras \| .* \| {}\.{}\.".format(*guard.NEWEST_TESTED), page)


def test_the_self_check_passes():
    printed = warm.python("-m", "kerasx.check").stdout
    assert printed.count("\nok: ") == 5 + (BACKEND != "torch"), printed


@pytest.mark.only("jax", "torch")
def test_the_self_check_passes_without_tensorflow():
    hidden = "import runpy, sys; sys.modules['tensorflow'] = None"
    code, printed = run("-c", f"{hidden}; runpy.run_module('kerasx.check', run_name='__main__')")
    assert (code, printed.count("\nok: ")) == (0, 5 + (BACKEND != "torch")), printed


def test_the_self_check_reports_other_weights_and_errors(monkeypatch, capsys):
    from kerasx import check

    monkeypatch.setattr(kerasx.distribute, "split_cpu", lambda devices: None)
    first = next(iter(check.CHECKS.values()))
    monkeypatch.setattr(check, "CHECKS", {"steering": first, "raising": lambda: 1 / 0})
    monkeypatch.setattr(callbacks.ExponentialDecay, "_factor", lambda self, step: 1.0)
    assert check.main(1e-4) == 2
    assert capsys.readouterr().out.count("FAILED") == 2
