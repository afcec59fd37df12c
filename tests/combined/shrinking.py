"""Cuts a failing sequence down. Hypothesis's own shrinking would take hundreds of runs."""

PLAIN = {
    "compiled": False,
    "model": [],
    "schedule": None,
    "data": "arrays",
    "validation_freq": None,
    "steps_per_execution": 1,
    "resume": {"always": False, "place": 0, "every": 1},
}


def shrink(recipe, events, still_fails):
    """Leaves out each part in turn, for good if `still_fails(recipe, events)`."""
    for name, plain in PLAIN.items():
        if recipe[name] != plain and still_fails(recipe | {name: plain}, events):
            recipe = recipe | {name: plain}
    events = _fewer(events, lambda fewer: still_fails(recipe, fewer))
    listed = _fewer(recipe["callbacks"], lambda c: still_fails(recipe | {"callbacks": c}, events))
    recipe, (*wrappers, leaf) = recipe | {"callbacks": listed}, recipe["optimizer"]
    wrappers = _fewer(wrappers, lambda w: still_fails(recipe | {"optimizer": [*w, leaf]}, events))
    recipe = recipe | {"optimizer": [*wrappers, leaf]}
    return recipe, _fewer(events, lambda fewer: still_fails(recipe, fewer))


def _fewer(items, still_fails):
    for index in reversed(range(len(items))):
        if still_fails(fewer := items[:index] + items[index + 1 :]):
            items = fewer
    return items
