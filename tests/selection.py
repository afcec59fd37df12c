"""A pytest plugin that decides which tests run on which backend. CONTRIBUTING.md has the rules."""

import pytest

from tests.helpers import BACKEND, OLD_KERAS

BACKENDS = ("tensorflow", "jax", "torch")
MARKERS = [
    "only(*backends, reason=...): is skipped on any other backend",
    "compiled(*ids): the cases that TensorFlow and JAX run; torch and --all-cases ignore it",
]
# The errors with which an older Keras refuses what it lacks, with or without kerasx.
LACKING = [
    "`steps_per_execution` must be 1 with the PyTorch backend",
    "Expected an instance of `keras.regularizers.Regularizer`",
    "Expected an instance of `keras.constraints.Constraint`",
    "Unrecognized data type: x=<kerasx.data.grain.",
    "XlaCallModule from your TensorFlow installation supports up to",  # For a newer JAX's export.
]


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="also those not named in `compiled`")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Refuses a mark by which a test would silently not run. All its cases are at hand here."""
    cases = yield
    if isinstance(cases, list) and cases:
        for case in cases:
            for mark in case.iter_markers("only"):
                _check_names(case, mark, BACKENDS)
        if mark := cases[0].get_closest_marker("compiled"):
            _check_names(cases[0], mark, [_case_id(case) for case in cases])
            chosen = [case for case in cases if _is_compiled(case)]
            if any(map(_can_run, cases)) and not any(map(_can_run, chosen)):
                _refuse(cases[0], f"`compiled` must name a case that runs on {BACKEND}.")
    return cases


def pytest_collection_modifyitems(config, items):
    for item in items:
        for mark in item.iter_markers("only"):
            reason = mark.kwargs.get("reason", f"needs {' or '.join(mark.args)}")
            item.add_marker(pytest.mark.skipif(BACKEND not in mark.args, reason=reason))
    if BACKEND != "torch" and not config.getoption("--all-cases"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_compiled(item)])
        items[:] = filter(_is_compiled, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except (NotImplementedError, ValueError) as error:
        if OLD_KERAS and any(words in str(error) for words in LACKING):
            pytest.skip(f"this Keras lacks it: {error}")
        raise


def _case_id(item):
    return item.callspec.id if hasattr(item, "callspec") else None


def _can_run(item):
    return all(BACKEND in mark.args for mark in item.iter_markers("only"))


def _is_compiled(item):
    mark = item.get_closest_marker("compiled")
    return mark is None or _case_id(item) in mark.args


def _check_names(item, mark, known):
    if not mark.args or not set(mark.args) <= set(known):
        _refuse(item, f"`{mark.name}` must name some of {list(known)}. Received: {mark.args}")


def _refuse(item, message):
    raise pytest.Collector.CollectError(f"{item.originalname}: {message}")
