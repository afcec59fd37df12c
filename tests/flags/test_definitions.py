import subprocess
import sys

import pytest
from absl import flags
from absl.testing import flagsaver
from keras.optimizers import SGD

from kerasx import runs, schedules
from kerasx.callbacks import Resume
from kerasx.flags import DEFINE_callbacks, DEFINE_optimizer, DEFINE_schedule, DEFINE_strategy
from tests.helpers import count, counter

ARGUMENTS = [
    "--rate=LinearWarmup(CosineDecay(0.05, 4000), 200, 0, 0.05)",
    "--optimizer=Lookahead(SGD(momentum=0.9))",
    "--callbacks=PolyakAveraging(start_epoch=5), ReduceLROnPlateau(monitor='loss'), TerminateOnNaN",
    "--strategy=Multi-Worker",
]


def defined(*arguments):
    values = flags.FlagValues()
    DEFINE_schedule("rate", 0.1, "The rate.", values, short_name="r")
    DEFINE_optimizer("optimizer", "adam", "The optimizer.", values)
    DEFINE_callbacks("callbacks", [], "The callbacks.", values)
    DEFINE_strategy("strategy", "auto", "Where to train.", values)
    assert values(["script", *arguments]) == ["script"]
    return values


def test_defaults():
    values = defined()
    assert (values.rate, values.callbacks(), values.strategy) == (0.1, [], "auto")
    assert type(values.optimizer()).__name__ == "Adam"


def test_holders_and_required_flags():
    values = flags.FlagValues()
    rate = DEFINE_schedule("rate", schedules.StepLR(0.1, 3), "", values)
    optimizer = DEFINE_optimizer("optimizer", None, "", values, required=True)
    with pytest.raises(flags.IllegalFlagValueError, match="optimizer"):
        values(["script"])
    values(["script", "--optimizer", "sgd"])
    assert (rate.value.step_size, repr(optimizer.value)) == (3, "SGD()")


@pytest.mark.parametrize("arguments", [[], ARGUMENTS])
def test_values_go_to_a_flag_file_and_back(arguments, tmp_path):
    first = defined(*arguments)
    first.append_flags_into_file(tmp_path / "run.flags")
    second = defined(f"--flagfile={tmp_path / 'run.flags'}")
    assert second.flags_into_string() == first.flags_into_string()
    assert (second.optimizer, second.callbacks) == (first.optimizer, first.callbacks)


@pytest.mark.compiled("WarmupDecay(1.0)")
@pytest.mark.parametrize(
    "text",
    ["WarmupDecay(1.0)", "Product(WarmupDecay(1.0), 0.5)", "WarmupDecay(1.0, total_steps=9)"],
)
def test_a_flag_is_written_without_the_length_that_fit_has_set(text, tmp_path):
    values = defined(f"--rate={text}")
    given = values["rate"].serialize()
    count(counter(SGD(values.rate)), [Resume(tmp_path)], 2)
    assert values["rate"].serialize() == given == f"--rate={runs.load(tmp_path).settings['--rate']}"
    assert "total_steps" in repr(values.rate)
    values.rate = schedules.WarmupDecay(0.5, total_steps=7)
    assert values["rate"].serialize() == "--rate=WarmupDecay(learning_rate=0.5, total_steps=7)"


def test_a_windows_flag_file_with_quotes_and_an_override(tmp_path):
    quoted = [argument.replace("=", '="', 1) + '" ' for argument in ARGUMENTS]
    (tmp_path / "run.flags").write_bytes("\r\n".join(["# base", "", *quoted, ""]).encode())
    values = defined(f"--flagfile={tmp_path / 'run.flags'}", "-r", "1e-3")
    assert values.flags_into_string() == defined(*ARGUMENTS, "--rate=0.001").flags_into_string()
    assert values.strategy == "multi_worker"


def test_values_on_several_lines_are_written_on_one():
    broken = [argument.replace("=", '="\n ', 1).replace(", ", ",\n  ") for argument in ARGUMENTS]
    values = defined(*(argument + '"\n' for argument in broken))
    assert values.flags_into_string() == defined(*ARGUMENTS).flags_into_string()


def test_a_comment_in_a_listed_default_hides_nothing():
    default = ["TerminateOnNaN  # early", "PolyakAveraging(5)"]
    values = flags.FlagValues()
    DEFINE_callbacks("callbacks", default, "", values)
    assert len(values["callbacks"].value()) == 2


def test_flagsaver_and_set_default_take_parsed_values():
    values, other = defined(), defined(*ARGUMENTS)
    saved = flagsaver.save_flag_values(values)
    for name in ("rate", "optimizer", "callbacks"):
        values.set_default(name, other[name].value)
    assert len(values.callbacks()) == 3
    flagsaver.restore_flag_values(saved, values)
    assert values.callbacks() == []


@pytest.mark.parametrize(
    ("argument", "meant"),
    [
        ("--rate=StpLR(1, 2)", "StepLR"),
        ("--optimizer=adamm", "Adam"),
        ("--callbacks=PolyakAverage(1)", "PolyakAveraging"),
        ("--strategy=mirored", "mirrored"),
    ],
)
def test_a_typo_is_reported_when_parsing(argument, meant):
    with pytest.raises(flags.IllegalFlagValueError, match=f"Did you mean '{meant}'"):
        defined(argument)


def test_help_lists_the_names_under_the_defining_module():
    text = defined().module_help(__name__)
    for word in ("CosineAnnealingLR", "Lookahead", "PolyakAveraging", "mirrored", "'Adam()'"):
        assert word in text


@pytest.mark.only("tensorflow")
def test_importing_and_parsing_leave_tensorflow_unstarted():
    script = """
import sys
import tensorflow as tf
from absl import flags
from keras import ops
before = set(flags.FLAGS)
import kerasx.flags as kx
assert set(flags.FLAGS) == before
kx.DEFINE_schedule("rate", None, "")
kx.DEFINE_optimizer("optimizer", None, "")
kx.DEFINE_callbacks("callbacks", None, "")
kx.DEFINE_strategy("strategy", None, "")
flags.FLAGS(sys.argv)
kx.parse_callbacks("Anneal(weight_decay, LambdaLR(1, '0.9 ** step')), EarlyStopping, TensorBoard")
from kerasx.schedules import LambdaLR
LambdaLR(1, lambda step: ops.minimum(1, 0.9 ** step))
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
"""
    subprocess.run([sys.executable, "-c", script, *ARGUMENTS], check=True)
