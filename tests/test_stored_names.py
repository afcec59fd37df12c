"""Arguments have one name each, and files that were stored with a former one still open."""

import inspect
import json
import shutil

import keras
import pytest

import kerasx
from kerasx import callbacks
from tests import jobs
from tests.helpers import skip_on_old_keras
from tests.test_public import ARGUMENTS
from tests.test_stored import STORED, X, Y, compiled, stored_configs

FORMER = {"start", "saturate", "every", "period", "save_freq", "save_path"}


def test_no_class_takes_or_stores_a_former_name():
    for cls, arguments in ARGUMENTS.items():
        assert not FORMER & inspect.signature(cls).parameters.keys(), cls
        assert not FORMER & set(dir(cls(**arguments()))), cls
    with pytest.raises(ValueError, match="start_epoch"):
        kerasx.flags.parse_callbacks("PolyakAveraging(start=1)")


def test_the_stored_configs_hold_every_former_name():
    assert all(f'"{name}":' in json.dumps(stored_configs()) for name in FORMER)


def test_a_subclass_loads_its_config_under_the_names_of_its_own_constructor():
    class Own(callbacks.PolyakAveraging):
        def __init__(self, start):
            super().__init__(start_epoch=start - 1)
            self.start = start

    class Inherited(callbacks.PolyakAveraging):
        pass

    assert Own.from_config(Own(3).get_config()).start_epoch == 2
    assert Inherited.from_config({"start": 3, "save_freq": 2}).get_config().items() >= {
        ("start_epoch", 3),
        ("save_every_epochs", 2),
    }


def test_a_stored_optimizer_keeps_its_interval():
    skip_on_old_keras("cannot read the layers that 3.16 wrote")
    loaded = keras.saving.load_model(STORED / "averaged.keras")
    assert loaded.optimizer.inner_optimizer.inner_optimizer.every_steps == 2


@pytest.mark.parametrize("name", ["resume_1", "resume_2"])
def test_a_change_of_a_renamed_argument_is_noticed_in_a_stored_run(name, tmp_path):
    listed = [
        callbacks.PolyakAveraging(3) if type(c) is callbacks.PolyakAveraging else c
        for c in jobs.control()
    ]
    listed += [
        callbacks.PatienceStopping(0, 9, restore_best_weights=True),
        callbacks.Resume(shutil.copytree(STORED / name, tmp_path / "run")),
    ]
    with pytest.warns(UserWarning, match="PolyakAveraging start_epoch was 1 and is 3"):
        jobs.fit(compiled(jobs.sgd()), (X, Y), listed, 4)
