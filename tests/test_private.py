"""kerasx's dependence on what Keras does not promise."""

import ast
import re
from pathlib import Path

import keras
import pytest

import kerasx
from tests.helpers import OLD_KERAS

PACKAGE = Path(kerasx.__file__).parent
SOURCES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def nodes(kinds, private=None):
    for path, tree in SOURCES.items():
        if private in (None, path.parent.name == "_private"):
            yield from (node for node in ast.walk(tree) if isinstance(node, kinds))


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[a-z][a-z_]+", name)


def used(private):
    """The private names that are read or patched, and that kerasx does not define for itself."""
    names = {node.attr for node in nodes(ast.Attribute, private)}
    names |= {node.arg for node in nodes(ast.keyword, private)}
    names |= {node.value for node in nodes(ast.Constant, True) if private}
    own = {node.name for node in nodes(ast.FunctionDef, private)}
    own |= {node.id for node in nodes(ast.Name, private)}
    own |= {n.attr for n in nodes(ast.Attribute, private) if ast.unparse(n.value) == "self"}
    return set(filter(is_private, names - own))


@pytest.fixture(scope="module")
def names_in_keras():
    sources = (path.read_text() for path in Path(keras.__file__).parent.rglob("*.py"))
    return {name for text in sources for name in re.findall(r"(?:\.|def )(_\w+)", text)}


def test_no_private_module_is_imported():
    imported = [alias.name for node in nodes(ast.Import) for alias in node.names]
    imported += [f"{n.module}.{alias.name}" for n in nodes(ast.ImportFrom) for alias in n.names]
    assert not [name for name in imported if name.startswith(("keras.src", "tensorflow.python"))]


def test_private_attributes_are_used_in_one_package_alone(names_in_keras):
    assert not used(private=False) & names_in_keras


# Python's and TensorFlow's own.
ELSEWHERE = {"_current_frames", "_getframe", "_replace", "_value_specs"}


@pytest.mark.parametrize("name", sorted(used(private=True) - ELSEWHERE))
def test_keras_still_has_each_private_name(name, names_in_keras):
    if OLD_KERAS and name in ("_backend_maybe_overwrite_model_variables", "_epoch"):
        pytest.skip("came later, and kerasx does without it")
    assert name in names_in_keras, f"Keras {keras.__version__} has no {name}: mend kerasx/_private."


def test_fit_still_has_the_locals_that_are_read():
    loop = keras.Model.fit
    while hasattr(loop, "__wrapped__"):
        loop = loop.__wrapped__
    assert {"epoch", "epoch_iterator", "initial_epoch", "validation_data"} <= {
        *loop.__code__.co_varnames,
        *loop.__code__.co_cellvars,
    }
