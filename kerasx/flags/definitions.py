"""The DEFINE functions, which follow those of `absl.flags`."""

from collections.abc import Callable
from typing import Any

from absl import flags
from keras.optimizers.schedules import LearningRateSchedule

from kerasx import distribute
from kerasx._util._secrets import hidden
from kerasx.flags import _names, parsing
from kerasx.runs import environment
from kerasx.schedules.base import check_schedule

# So that --help lists a flag under the script that defines it.
flags.disclaim_key_flags()


def DEFINE_schedule(
    name: str,
    default: str | float | LearningRateSchedule | None,
    help: str,
    flag_values: flags.FlagValues = flags.FLAGS,
    required: bool = False,
    **args: Any,
) -> flags.FlagHolder:
    """Defines a command-line flag that takes a learning rate or a schedule.

    The flag accepts a number, or a call of a kerasx or Keras schedule, such as
    `--learning_rate='StepLR(0.1, step_size=1000)'`. The text is parsed, never executed.

    A flag file never holds the `total_steps` that `fit` gives a `WarmupDecay`, so it fits a run of
    any length, even if you write it after training.

    Args:
        name: The flag's name, without the leading dashes.
        default: The value if the flag is not given: such a text, a number, a schedule or None.
        help: The flag's text in `--help`. The syntax and the accepted class names are appended.
        flag_values: The `FlagValues` to register the flag in. By default, absl's global `FLAGS`.
        required: Whether the command line must give the flag. `default` must then be None.
        **args: Further arguments of `absl.flags.DEFINE`, such as `short_name`.

    Returns:
        An absl `FlagHolder`. Once the flags are parsed, its `value` is a float or a schedule.

    Raises:
        absl.flags.IllegalFlagValueError: If `default` is invalid. An invalid value on the command
            line raises it when the flags are parsed.

    Examples:
        >>> from absl import flags
        >>> values = flags.FlagValues()
        >>> flag = kerasx.flags.DEFINE_schedule("lr", 0.01, "The learning rate.", values)
        >>> unparsed = values(["train.py", "--lr=StepLR(0.1, 1000)"])
        >>> flag.value
        StepLR(learning_rate=0.1, step_size=1000)
    """

    def parse(value: Any) -> Any:
        if isinstance(value, str):
            return parsing.parse_schedule(value)
        return check_schedule(name, value)

    syntax = _Syntax("schedule", parse, "a number, or a call such as StepLR(0.1, step_size=1000)")
    return _define(syntax, name, default, help, flag_values, syntax, required=required, **args)


def DEFINE_optimizer(
    name: str,
    default: str | None,
    help: str,
    flag_values: flags.FlagValues = flags.FLAGS,
    required: bool = False,
    **args: Any,
) -> flags.FlagHolder:
    """Defines a command-line flag that takes an optimizer.

    The flag accepts the name or a call of a kerasx or Keras optimizer, such as `--optimizer=adam`
    or `--optimizer='Lookahead(SGD(momentum=0.9))'`. The text is parsed, never executed.

    The flag's value is a factory, not an optimizer, because an optimizer's variables must be
    created inside the distribution strategy's scope. Call the factory there. If the learning rate
    comes from another flag, pass it as `learning_rate=`, and it goes to the innermost optimizer.

    Args:
        name: The flag's name, without the leading dashes.
        default: The value if the flag is not given: such a text, or None.
        help: The flag's text in `--help`. The syntax and the accepted class names are appended.
        flag_values: The `FlagValues` to register the flag in. By default, absl's global `FLAGS`.
        required: Whether the command line must give the flag. `default` must then be None.
        **args: Further arguments of `absl.flags.DEFINE`, such as `short_name`.

    Returns:
        An absl `FlagHolder`. Once the flags are parsed, each call of its `value` returns a new
            optimizer.

    Raises:
        absl.flags.IllegalFlagValueError: If `default` is invalid. An invalid value on the command
            line raises it when the flags are parsed.

    Examples:
        >>> from absl import flags
        >>> values = flags.FlagValues()
        >>> flag = kerasx.flags.DEFINE_optimizer("optimizer", "adam", "The optimizer.", values)
        >>> unparsed = values(["train.py", "--optimizer=SGD(momentum=0.9)"])
        >>> optimizer = flag.value(learning_rate=0.5)
        >>> type(optimizer).__name__, optimizer.momentum, optimizer.get_config()["learning_rate"]
        ('SGD', 0.9, 0.5)
    """

    def parse(value: Any) -> Any:
        parsed = isinstance(value, parsing.OptimizerFactory)
        return value if parsed else parsing.parse_optimizer(value)

    syntax = _Syntax("optimizer", parse, "a name, or a call such as Lookahead(SGD(momentum=0.9))")
    return _define(syntax, name, default, help, flag_values, syntax, required=required, **args)


def DEFINE_callbacks(
    name: str,
    default: str | list[str] | None,
    help: str,
    flag_values: flags.FlagValues = flags.FLAGS,
    required: bool = False,
    **args: Any,
) -> flags.FlagHolder:
    """Defines a command-line flag that takes a list of callbacks.

    The flag accepts calls separated by commas, such as
    `--callbacks='PolyakAveraging(5), EarlyStopping(patience=3)'`. The text is parsed, never
    executed. It may name kerasx's callbacks, and Keras's `BackupAndRestore`, `CSVLogger`,
    `EarlyStopping`, `ModelCheckpoint`, `SwapEMAWeights`, `TensorBoard` and `TerminateOnNaN`.

    As with `absl.flags.DEFINE_list`, a later use of the flag replaces an earlier one.

    Args:
        name: The flag's name, without the leading dashes.
        default: The value if the flag is not given: such a text (`""` for no callbacks), a list of
            such texts, or None.
        help: The flag's text in `--help`. The syntax and the accepted class names are appended.
        flag_values: The `FlagValues` to register the flag in. By default, absl's global `FLAGS`.
        required: Whether the command line must give the flag. `default` must then be None.
        **args: Further arguments of `absl.flags.DEFINE`, such as `short_name`.

    Returns:
        An absl `FlagHolder`. Once the flags are parsed, each call of its `value` returns a list of
            new callbacks.

    Raises:
        absl.flags.IllegalFlagValueError: If `default` is invalid. An invalid value on the command
            line raises it when the flags are parsed.

    Examples:
        >>> from absl import flags
        >>> values = flags.FlagValues()
        >>> flag = kerasx.flags.DEFINE_callbacks("callbacks", "", "The callbacks.", values)
        >>> unparsed = values(["train.py", "--callbacks=PolyakAveraging(5), EarlyStopping()"])
        >>> [type(callback).__name__ for callback in flag.value()]
        ['PolyakAveraging', 'EarlyStopping']
    """

    def parse(value: Any) -> Any:
        if isinstance(value, parsing.CallbacksFactory):
            return value
        # The line break ends a comment, which would hide the texts after it.
        return parsing.parse_callbacks("\n, ".join(value) if isinstance(value, list) else value)

    syntax = _Syntax("callback", parse, "calls such as PolyakAveraging(5), ReduceLROnPlateau()")
    return _define(syntax, name, default, help, flag_values, syntax, required=required, **args)


def DEFINE_strategy(
    name: str,
    default: str | None,
    help: str,
    flag_values: flags.FlagValues = flags.FLAGS,
    required: bool = False,
    **args: Any,
) -> flags.FlagHolder:
    """Defines a command-line flag that takes the name of a distribution strategy.

    The names are `auto`, `one_device`, `mirrored`, `multi_worker` and `tpu`. Letter case,
    underscores and hyphens do not matter. Parsing the flag does not create the strategy.

    Args:
        name: The flag's name, without the leading dashes.
        default: The value if the flag is not given: one of those names, or None.
        help: The flag's text in `--help`. The accepted names are put in front of it.
        flag_values: The `FlagValues` to register the flag in. By default, absl's global `FLAGS`.
        required: Whether the command line must give the flag. `default` must then be None.
        **args: Further arguments of `absl.flags.DEFINE`, such as `short_name`.

    Returns:
        An absl `FlagHolder`. Once the flags are parsed, its `value` is the name to pass to
            `kerasx.distribute.get_strategy`.

    Raises:
        absl.flags.IllegalFlagValueError: If `default` is invalid. An invalid value on the command
            line raises it when the flags are parsed.

    Examples:
        >>> from absl import flags
        >>> values = flags.FlagValues()
        >>> flag = kerasx.flags.DEFINE_strategy("strategy", "auto", "Where to train.", values)
        >>> unparsed = values(["train.py", "--strategy=OneDevice"])
        >>> flag.value
        'one_device'
    """
    parser, serializer = _StrategyParser(distribute.STRATEGIES), flags.ArgumentSerializer()
    help = f"<{'|'.join(distribute.STRATEGIES)}>: {help}"
    return _define(parser, name, default, help, flag_values, serializer, required=required, **args)


def _define(
    parser: Any, name: str, default: Any, help: str, values: Any, serializer: Any, **args: Any
) -> flags.FlagHolder:
    """Defines a flag, whose value `Resume` then records."""
    holder = flags.DEFINE(parser, name, default, help, values, serializer, **args)
    environment.FLAGS[name] = values[name]
    return holder


class _Syntax(flags.ArgumentParser, flags.ArgumentSerializer):
    def __init__(self, kind: str, parse: Callable[[Any], Any], example: str) -> None:
        self._kind = kind
        self._parse = parse
        self.syntactic_help = f"{example}; names: {', '.join(sorted(_names.CLASSES[kind]))}"

    def parse(self, argument: Any) -> Any:
        try:
            return self._parse(argument)
        except ValueError as error:
            if hidden(str(argument)) == str(argument):
                raise
            # For a ValueError, absl would quote the whole text.
            message = f"flag {hidden(str(argument))}: {error}"
        raise flags.IllegalFlagValueError(message)

    def serialize(self, value: Any) -> str:
        return environment.flag_text(value)

    def flag_type(self) -> str:
        return self._kind


class _StrategyParser(flags.EnumParser):
    def parse(self, argument: str) -> str:
        return _names.find_name("strategy", str(argument).strip().strip("'\""), self.enum_values)
