"""Arguments with a clearer name now go on working under the one that was released."""

import inspect

import keras
import numpy as np
import pytest

import kerasx
from kerasx import callbacks
from kerasx._renamed import former_names
from kerasx._walk import arguments_of
from tests.helpers import count, counter, mlp, regression, w
from tests.test_public import ARGUMENTS

RENAMED = [cls for cls in ARGUMENTS if former_names(cls)]
VALUES = {"start": 2, "saturate": 5, "every": 3, "period": 4, "save_freq": 2}
VALUES |= {"save_path": "a.keras"}


def both_spellings(cls):
    names = former_names(cls)
    common = {k: v for k, v in ARGUMENTS[cls]().items() if k not in (*names, *names.values())}
    present = {name: VALUES[old] for name, old in names.items()}
    return common | present, common | {old: VALUES[old] for old in names.values()}


def test_no_class_has_a_name_without_a_unit_alone():
    for cls in ARGUMENTS:
        vague = inspect.signature(cls).parameters.keys() & VALUES.keys()
        assert vague == set(former_names(cls).values()), cls


def test_both_names_give_one_object_and_the_released_config():
    for cls in RENAMED:
        for arguments in both_spellings(cls):
            made = cls(**arguments)
            for name, old in former_names(cls).items():
                assert getattr(made, name) == getattr(made, old) == VALUES[old]
                assert made.get_config()[old] == VALUES[old] and name not in made.get_config()
                setattr(made, old, "changed")
                assert getattr(made, name) == "changed"
                setattr(made, name, "again")
                assert getattr(made, old) == "again"


def test_an_error_names_what_the_caller_wrote():
    for cls in RENAMED:
        for arguments in both_spellings(cls):
            for name in arguments.keys() & {*former_names(cls), *VALUES}:
                with pytest.raises(ValueError, match=f"`{name}` must be .* {name}=-1"):
                    cls(**arguments | {name: -1})


def test_giving_both_is_refused():
    for args, kwargs in ((), {"start_epoch": 1}), ((1,), {}):
        with pytest.raises(ValueError, match="`start` is the former name of `start_epoch`"):
            callbacks.PolyakAveraging(*args, start=2, **kwargs)


def test_flags_take_both_and_print_the_present_one():
    for text in "start=2, saturate=5", "start_step=2, end_step=5", "2, EndStep=5":
        (made,) = kerasx.flags.parse_callbacks(f"LinearDecay({text}, decay_factor=0.5)")()
        assert repr(made) == "LinearDecay(start_step=2, end_step=5, decay_factor=0.5)"
    (made,) = kerasx.flags.parse_callbacks("PolyakAveraging(1, filepath='~/a.keras')")()
    assert made.filepath.endswith("/a.keras") and "~" not in made.filepath
    assert kerasx.flags.parse_optimizer("Averaged(SGD, start_step=3)")(0.5).start == 3
    with pytest.raises(ValueError, match=r"'end_step'\. It takes: start_step, end_step, d"):
        kerasx.flags.parse_callbacks("LinearDecay(start_step=1, decay_factor=0.1)")
    with pytest.raises(ValueError, match="former name"):
        kerasx.flags.parse_callbacks("PolyakAveraging(start=1, start_epoch=2)")


def test_a_subclass_keeps_the_names_of_its_own_constructor():
    class Old(callbacks.PolyakAveraging):
        def __init__(self, start):
            super().__init__(start=start)

    class New(callbacks.PolyakAveraging):
        def __init__(self, start_epoch):
            super().__init__(start_epoch=start_epoch)

    assert (Old(2).get_config(), New(2).get_config()) == ({"start": 2}, {"start_epoch": 2})


def test_a_released_subclass_may_use_the_present_names_for_its_own_ends():
    class FromOne(callbacks.PolyakAveraging):
        def __init__(self, start_epoch):
            super().__init__(start=start_epoch - 1)
            self.start_epoch, self.filepath = start_epoch, "log.csv"

    count(model := counter(), [made := FromOne(3)], 4)
    assert w(model) == 3.5
    assert (made.get_config(), made.filepath) == ({"start_epoch": 3}, "log.csv")


def test_saves_hold_the_former_names():
    described = arguments_of(callbacks.StochasticWeightAveraging(2, every_steps=3))
    assert (described["start"], described["period"], described["save_freq"]) == (2, 3, 1)


@pytest.mark.filterwarnings("error::UserWarning:kerasx")
def test_a_script_may_change_its_spelling_in_the_middle_of_a_run(tmp_path):
    def train(folder, epochs, average, resume):
        (model := mlp(seed=0)).compile(keras.optimizers.SGD(0.05), "mse")
        listed = [
            callbacks.PolyakAveraging(**{average: 1}),
            callbacks.Resume(tmp_path / folder, **{resume: 2}),
        ]
        model.fit(kerasx.data.batches(regression(), 8), epochs=epochs, callbacks=listed, verbose=0)
        return model.get_weights()[0]

    train("a", 2, "start", "every")
    resumed = train("a", 3, "start_epoch", "every_epochs")
    np.testing.assert_array_equal(resumed, train("b", 3, "start", "every"))


def test_a_subclass_of_resume_hands_all_its_settings_to_the_members(tmp_path):
    class KeepOne(callbacks.Resume):
        def __init__(self, folder):
            super().__init__(folder, keep=1)

    (ensemble := kerasx.ensemble.Ensemble([mlp(seed=0)])).compile("sgd", "mse")
    data = kerasx.data.batches(regression(8), 8)
    ensemble.fit_sequentially(data, epochs=2, callbacks=[KeepOne(tmp_path)], verbose=0)
    assert [path.name for path in tmp_path.glob("*/epoch-*")] == ["epoch-000002.zip"]
