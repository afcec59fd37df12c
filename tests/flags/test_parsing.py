import contextlib

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kerasx import callbacks, optimizers
from kerasx import schedules as s
from kerasx.flags import parse_callbacks, parse_optimizer, parse_schedule

stock = keras.optimizers.schedules
rates, factors = st.floats(0, 10), st.floats(0, 1, exclude_min=True)
counts = st.integers(1, 2**29)
marks = st.lists(counts, unique=True, min_size=2, max_size=2).map(sorted)
schedules = st.recursive(
    st.one_of(
        *(st.builds(cls, rates, factors) for cls in (s.ExponentialLR, s.NaturalExpLR)),
        *(st.builds(cls, rates, counts) for cls in (s.CosineAnnealingLR, s.LinearLR, s.StepLR)),
        st.builds(s.InverseTimeLR, rates, rates),
        st.builds(s.CosineWarmRestartsLR, rates, counts, counts),
        st.builds(s.CyclicLR, st.just(0), rates, counts, scale_fn=st.just(lambda n: 1 / n)),
        st.builds(s.LambdaLR, rates, factors.map(lambda factor: lambda step: factor**step)),
        st.builds(s.MultiStepLR, rates, marks, factors),
        st.builds(s.NoamLR, counts, counts, rates),
        st.builds(s.OneCycleLR, st.floats(1, 2), st.integers(2, 99), three_phase=st.booleans()),
        st.builds(s.PiecewiseLR, marks, st.tuples(rates, rates, rates)),
        st.builds(s.PolynomialLR, rates, counts, rates, factors, st.booleans()),
        st.builds(s.WarmupStableDecay, rates, counts, counts, counts),
        st.builds(stock.CosineDecay, rates, counts).map(lambda inner: s.Shifted(inner, -1)),
    ),
    lambda inner: st.one_of(
        st.builds(s.LinearWarmup, inner | rates, counts, st.just(0), rates),
        st.builds(s.PerEpoch, inner, counts),
        st.builds(s.Product, inner, inner | rates),
        st.builds(s.Sequential, st.tuples(inner, rates, inner), marks),
    ),
    max_leaves=4,
)
WORDS = """StepLR Product Sequential LambdaLR CosineDecay PiecewiseConstantDecay SGD Lookahead
Anneal EarlyStopping PolyakAveraging 0.5 3 -1 1e999 1j None true 'step' b'' ... x *x **x"""
words = st.sampled_from(WORDS.split())
calls = st.recursive(
    words,
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["{}({})", "{}(gamma={})", "{1}.{0}", "[{1}]", "{{{}: {}}}", "{} + {}"]),
        words,
        st.lists(inner, max_size=3).map(", ".join),
    ),
    max_leaves=6,
)


@settings(max_examples=60)
@given(schedules)
def test_a_repr_parses_back(schedule):
    serialize = keras.saving.serialize_keras_object
    assert serialize(parse_schedule(repr(schedule))) == serialize(schedule)


@settings(max_examples=150)
@given(calls | st.text() | st.text("([{,-1e.'\\\0\ud800 \n"))
def test_no_text_raises_anything_but_value_error(text):
    for parse in (parse_schedule, parse_optimizer, parse_callbacks):
        with contextlib.suppress(ValueError):
            parse(text)


@pytest.mark.parametrize(("text", "rate"), [("1", 1.0), (" 1E-3\r\n", 0.001), ("+.5,", 0.5)])
def test_a_bare_number_is_a_float(text, rate):
    assert repr(parse_schedule(text)) == repr(rate)


@pytest.mark.parametrize(
    "text",
    [
        "CosineAnnealingLR(0.05, 4000)",
        "  cosineannealinglr ( .05 , t_max = 4e3 , ) ,\r\n",
        "cosine_annealing_lr(5e-2,\n  4_000)  # a comment",
        "'CosineAnnealingLR(0.05, 4000)'",
        "# a comment\n  CosineAnnealingLR\n\t(0.05,\xa04000)\n  ,\n",
    ],
)
def test_what_people_type(text):
    assert repr(parse_schedule(text)) == repr(s.CosineAnnealingLR(0.05, 4000))


@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize(
    "space", ["\n", "\r\n    ", "\r", "\n\n\t", " \\\n  ", "  # it's one\n ", "\xa0", "\v\u2028"]
)
def test_white_space_between_callbacks(space, quote):
    parts = ["PolyakAveraging(5),", "CSVLogger('a #  b.csv'),", "TerminateOnNaN"]
    text = f" {quote}{space.join(['', *parts, ''])}{quote}\n"
    assert repr(parse_callbacks(text)) == " ".join(parts) + "()"


def test_a_tilde_in_a_path_is_the_home_folder(tmp_path, monkeypatch):
    home, here = tmp_path / "home", tmp_path / "here"
    for folder in (home, here):
        folder.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(here)
    text = (
        "CSVLogger('~/log.csv'), ModelCheckpoint(filepath='~/{epoch}.weights.h5', "
        "save_weights_only=True), BackupAndRestore('~/backup', delete_checkpoint=False), "
        "TensorBoard('~/board'), CSVLogger('./~a.csv')"
    )
    make = parse_callbacks(text)
    assert repr(make) == text  # so a written flag file suits another user
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mae")
    model.fit(np.ones((1, 1)), np.ones((1, 1)), callbacks=make(), verbose=0)
    assert {path.name for path in home.iterdir()} == {"log.csv", "1.weights.h5", "backup", "board"}
    assert [path.name for path in here.iterdir()] == ["~a.csv"]


def test_words_without_quotes():
    schedule = parse_schedule("OneCycleLR(1, 10, anneal_strategy=linear, three_phase=true)")
    assert (schedule.anneal_strategy, schedule.three_phase) == ("linear", True)
    (stopping,) = parse_callbacks("EarlyStopping(val_accuracy, mode=max)")()
    assert stopping.monitor == "val_accuracy"


def test_a_name_means_the_class_that_fits_its_place():
    assert type(parse_schedule("ExponentialDecay(0.1, 10, 0.5)")) is stock.ExponentialDecay
    built = parse_callbacks("[ExponentialDecay(1.01, 0), ReduceLROnPlateau]")()
    assert list(map(type, built)) == [callbacks.ExponentialDecay, callbacks.ReduceLROnPlateau]


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_schedule, "CosineAnealingLR(0.1, 10)", "Did you mean 'CosineAnnealingLR'"),
        (parse_schedule, "StepLR(0.1, stepsise=3)", "Did you mean 'step_size'"),
        (parse_schedule, "StepLR(0.1)", "missing.*step_size"),
        (parse_schedule, "StepLR(0.1, 2, gamma=0.1, GAMMA=0.2)", "given twice"),
        (parse_schedule, "Shifted(StepLR(0.1, 0), 1)", "StepLR: `step_size` must be"),
        (parse_schedule, "StepLR(0.1, 3", "never closed"),
        (parse_schedule, "CosineDecay('0.1', 10)", "initial_learning_rate"),
        (parse_schedule, "CosineDecay(0.1, 0)", "decay_steps"),
        (parse_schedule, "Adam()", "among the optimizers"),
        (parse_schedule, "0,5", "not 2 values"),
        (parse_schedule, "", "not 0 values"),
        (parse_schedule, "-0.1", "at least 0"),
        (parse_schedule, "1e999", "finite"),
        (parse_schedule, "True", "number"),
        (parse_schedule, None, "a string"),
        (parse_schedule, "LambdaLR(0.1, lambda step: 1)", "only numbers"),
        (parse_schedule, "1" * 10_001, "limit is 10000"),
        (parse_schedule, "Shifted(" * 20 + "1" + ", 1)" * 20, "more than 20 deep"),
        (parse_schedule, "-" * 9000 + "1", "more than 20 deep"),
        (parse_schedule, "1+" * 4000 + "1", "more than 20 deep"),
        (parse_optimizer, "0.1", "an optimizer"),
        (parse_optimizer, "SGD(momentun=0.9)", "Did you mean 'momentum'"),
        (parse_optimizer, "SGD(momentum='high')", "momentum"),
        (parse_optimizer, "SGD(nesterov='False')", "True or False"),
        (parse_optimizer, "SGD(StepLR(0.1, 0))", "step_size"),
        (parse_optimizer, "Lookahead(SGD(-1))", "learning_rate"),
        (parse_optimizer, "Lookahead(0.1)", "an optimizer"),
        (parse_callbacks, "PolyakAveraging(start_epoch=-1)", "start"),
        (parse_callbacks, "PolyakAveraging(1) TerminateOnNaN()", "comma"),
        (parse_callbacks, "PolyakAveraging(1)\nTerminateOnNaN()", "comma"),
        (parse_callbacks, "PolyakAveraging)(1", "Cannot read"),
        (parse_callbacks, "CSVLogger('a\tb.csv')", "control characters"),
        (parse_callbacks, "3", "callbacks"),
        (parse_callbacks, r"CSVLogger('runs\new.csv')", "backslash"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(parse, text, message):
    with pytest.raises(ValueError, match=message):
        parse(text)


def test_text_is_never_run(tmp_path):
    code = f"open({str(tmp_path / 'made')!r}, 'w')"
    for text in (code, f"StepLR({code}, 1)", f"LambdaLR(1, {code!r})"):
        with pytest.raises(ValueError):
            parse_schedule(text)
    assert not list(tmp_path.iterdir())


def test_factories_build_new_objects():
    make = parse_optimizer("sgd(1, momentum=0)")
    assert make() is not make()
    assert float(make().learning_rate) == 1
    make = parse_callbacks("PolyakAveraging(start_epoch=5),")
    assert make()[0] is not make()[0]
    assert parse_callbacks("")() == parse_callbacks("none")() == []


@pytest.mark.parametrize(
    "text",
    [
        "Averaged('adam', decay=0.9)",
        "LayerwiseDecay(Lookahead(AdamW(weight_decay=0, clipnorm=1)), 0.5, ['body', 'head'])",
        "RateMultipliers(RMSprop, {'head': 10, 'bias': 2})",
    ],
)
def test_the_rate_reaches_the_innermost_optimizer(text):
    make = parse_optimizer(text)
    assert parse_optimizer(repr(make)) == make
    optimizer = make(learning_rate=0.25)
    while hasattr(optimizer, "inner_optimizer"):
        optimizer = optimizer.inner_optimizer
    assert float(optimizer.learning_rate) == 0.25


def test_the_rate_is_given_once():
    with pytest.raises(ValueError, match="given twice"):
        parse_optimizer("Lookahead(SGD(0.1))")(learning_rate=0.2)
    assert float(parse_optimizer("Adam")(learning_rate=1).learning_rate) == 1


def test_parsed_pieces_train_as_written():
    make = parse_optimizer("LossScaleOptimizer(Lookahead(SGD, sync_period=2), initial_scale=2)")
    optimizer = make(learning_rate=parse_schedule("PiecewiseLR([2], [1, 4])"))
    assert type(optimizer.inner_optimizer) is optimizers.Lookahead
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(optimizer, "mae")
    x = np.ones((1, 1))
    model.fit(x, 99 * x, epochs=4, callbacks=parse_callbacks("PolyakAveraging(2)")(), verbose=0)
    # The weight goes 1, 2 -> 1, 5, 9 -> 5, and the last two are averaged.
    assert model.get_weights()[0].item() == pytest.approx(5)
