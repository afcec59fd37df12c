"""Each public class and function has a docstring that stands alone, and its example runs."""

import doctest
import inspect
import re

import keras
import numpy as np
import pytest

import kerasx
from kerasx.training.step import Step
from tests.test_public import public

DOCUMENTED = {name: value for name, value in public().items() if callable(value)}
DOCUMENTED["kerasx.training.step.Step"] = Step  # Users get one, and never make one.


def examples(name, value):
    """Those of a class's methods come too."""
    names = {"keras": keras, "kerasx": kerasx, "np": np}
    return [
        test for test in doctest.DocTestFinder().find(value, name, globs=names) if test.examples
    ]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_docstring_is_whole_and_its_example_runs(name, tmp_path, monkeypatch):
    value = DOCUMENTED[name]
    text = inspect.cleandoc(value.__doc__)
    signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    for argument in signature.parameters.values():
        is_named = argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        if is_named and argument.name != "self" and value not in (kerasx.fit, Step):
            assert re.search(rf"^    {argument.name}: ", text, re.MULTILINE), argument.name
    assert "Examples:\n" in text and ">>> " in text
    monkeypatch.chdir(tmp_path)
    report = []
    for test in examples(name, value):
        runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
        runner.run(test, out=report.append)
    assert not report, "".join(report)
