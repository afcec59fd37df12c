import math

from hypothesis import given
from hypothesis import strategies as st

from kerasx.callbacks import _rules as rules

COSTS = st.lists(st.integers(-20, 20).map(float) | st.just(math.nan), max_size=30)


@given(COSTS)
def test_best_is_the_least_number(costs):
    rule = rules.Best()
    for cost in costs:
        rule.improves(cost)
    assert rule.best == min((cost for cost in costs if not math.isnan(cost)), default=None)


@given(st.integers(0, 5), st.integers(0, 3))
def test_a_flat_metric_is_cut_at_even_intervals(patience, cooldown):
    rule = rules.Plateau(patience=patience, cooldown=cooldown)
    cuts = [n for n in range(40) if rule.update(1.0)[1]]
    assert cuts == list(range(patience + 1, 40, patience + 1 + cooldown))


@given(COSTS, st.integers(0, 30), st.integers(0, 2))
def test_a_rule_goes_on_from_its_state(costs, cut, kind):
    make = [
        lambda: rules.Plateau(0.1, patience=1, cooldown=1),
        lambda: rules.Patience(0.1, initial=3),
        lambda: rules.Trend(1.0, 0.5, 0.9, 2.0),
    ][kind]
    whole, first, second = make(), make(), make()
    decisions = [first.update(cost) for cost in costs[:cut]]
    second.set_state(first.get_state())
    decisions += [second.update(cost) for cost in costs[cut:]]
    assert decisions == [whole.update(cost) for cost in costs]


def test_a_trend_points_the_same_way_below_zero():
    rule = rules.Trend(1.0, 0.5, 0.9, 2.0)
    costs = [-1, -0.9, -0.95, -2, math.nan]
    assert [rule.update(cost) for cost in costs] == [None, 0.5, 2.0, 1.0, 0.5]
