"""`Resume` with a plateau's `restore_best_weights`, against values worked out by hand.

The counter takes two steps an epoch at a rate of 1. Epoch 2 is the best, and epoch 3 the first bad
one. After epoch 4 the plateau halves the rate, and goes back to the weight of epoch 2.
"""

import keras
import pytest

from kerasx import callbacks, optimizers, schedules
from tests.helpers import Interrupt, Scores, Trail, count, counter, w

SCORES = [2, 1, 3, 3, 0.5, 0.25]
SGD = keras.optimizers.SGD
# The optimizer, further callbacks, and the weight that each epoch's end sees.
CASES = {
    "float": (lambda: SGD(1.0), list, [2, 4, 6, 8, 5, 6]),
    # The schedule halves the rate by itself from step 10, since a rewind keeps the step count.
    "schedule": (lambda: SGD(schedules.StepLR(1.0, 10, 0.5)), list, [2, 4, 6, 8, 5, 5.5]),
    # The velocity after n steps is 2 - 2 ** (1 - n). It is kept, and then falls toward 1.
    "momentum": (
        lambda: SGD(1.0, momentum=0.5),
        list,
        [2.5, 6.125, 10.03125, 14.0078125, 8.869140625, 11.05517578125],
    ),
    # Steps: 1 2, 0.75 1.75, 2.75 1.5, 2.5 3.5. A new period from 1.75: 2.25 2.75, 2.125 2.625.
    "lookahead": (
        lambda: optimizers.Lookahead(SGD(1.0), 3, 0.25),
        list,
        [2, 1.75, 1.5, 3.5, 2.75, 2.625],
    ),
    # The best is the average 3.125, from which both the weight and its average go on.
    "average": (
        lambda: SGD(1.0),
        lambda: [callbacks.ExponentialMovingAverage(0.5, warmup=False)],
        [1.5, 3.125, 5.03125, 7.0078125, 3.75, 4.65625],
    ),
}
MOMENTS = {
    "before": (3, "on_epoch_begin"),
    "as_it_is_decided": (3, "on_epoch_end"),
    "just_after": (4, "on_epoch_begin"),
    "in_the_next_epoch": (4, "on_train_batch_end"),
}


@pytest.mark.compiled(
    "float-before",
    "schedule-as_it_is_decided",
    "momentum-just_after",
    "lookahead-in_the_next_epoch",
    "average-just_after",
)
@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("case", CASES)
def test_a_rewind_happens_once_wherever_the_run_is_killed(case, moment, tmp_path):
    (optimizer, more, expected), (after, hook) = CASES[case], MOMENTS[moment]

    def script(*last):
        plateau = callbacks.ReduceLROnPlateau(factor=0.5, patience=1, restore_best_weights=True)
        model = counter(optimizer())
        listed = [callbacks.Resume(tmp_path), Scores(SCORES), plateau, *more(), *last]
        return model, plateau, count(model, listed, epochs=6, steps=2)

    first, second = Trail(), Trail()
    with pytest.raises(KeyboardInterrupt):
        script(Interrupt(after, hook), first)
    model, plateau, history = script(second)
    assert (first.epochs, second.epochs) == (expected[:after], expected[after:])
    assert (w(model), plateau.cut_epochs) == (expected[-1], [4])
    assert history["learning_rate"][:5] == [1, 1, 1, 1, 0.5]
