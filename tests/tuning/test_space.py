import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.model_selection import ParameterGrid, ParameterSampler

from kerasx.tuning.space import settings, warn_at_edges

LISTS = st.lists(st.integers(), min_size=1, max_size=4, unique=True)


@given(st.dictionaries(st.sampled_from("abc"), LISTS, min_size=1), st.integers(1, 70))
def test_lists_give_their_grid_or_distinct_points_of_it(space, trials):
    grid, drawn = list(ParameterGrid(space)), settings(space, trials, 0)
    assert settings(dict(sorted(space.items())), None, 0) == grid
    assert sum(point in drawn for point in grid) == len(drawn) == min(trials, len(grid))


def test_distributions_are_drawn_as_scikit_learn_draws_them():
    space = {"a": stats.loguniform(1e-4, 1), "b": ["x", "y"], "c": stats.randint(1, 99)}
    drawn = settings(space, None, 5)
    assert drawn == list(ParameterSampler(space, 8, random_state=5))
    assert list(map(type, drawn[0].values())) == [float, str, int]


@pytest.mark.parametrize(
    "space", [{}, [1], {1: [1]}, {"a": []}, {"a": "text"}, {"a": 0.1}, {"a": range(10**12)}]
)
def test_a_bad_space_is_refused(space):
    with pytest.raises(ValueError, match="`space"):
        settings(space, None, 0)


def test_a_huge_grid_needs_a_number_of_trials():
    space = dict.fromkeys("abcdefghijklmnop", range(100))
    assert len(settings(space, 5, 0)) == 5
    with pytest.raises(ValueError, match="`trials` must be given"):
        settings(space, None, 0)


@pytest.mark.parametrize(
    ("values", "warned"),
    [([1, 2, 3], [1, 3]), ([0, 0.1, 0.2], [0.2]), ([1, 2], []), (["a", "b", "c"], [])],
)
def test_only_a_number_at_an_open_edge_is_warned_of(values, warned):
    for value in values:
        with warnings.catch_warnings(record=True, action="always") as caught:
            warn_at_edges({"a": value}, [{"a": x} for x in values])
        assert len(caught) == (value in warned)
