"""The DEFINE functions, which follow those of `absl.flags`."""

from collections.abc import Callable
from typing import Any

from absl import flags
from keras.optimizers.schedules import LearningRateSchedule

from kerasx import distribute
from kerasx._config import describe
from kerasx.flags import _names, parsing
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
    """Defines a flag whose value is a float or a schedule.

    Args:
        name: The flag's name.
        default: Text for `parse_schedule`, a number, a schedule or None.
        help: What the flag is for. The syntax and the known names are added to it.
        flag_values: Where to register the flag.
        required: Whether the flag must be given.
        **args: Passed to `absl.flags.DEFINE`, as `short_name` is.

    Returns:
        The flag's holder.
    """

    def parse(value: Any) -> Any:
        if isinstance(value, str):
            return parsing.parse_schedule(value)
        return check_schedule(name, value)

    syntax = _Syntax("schedule", parse, "a number, or a call such as StepLR(0.1, step_size=1000)")
    return flags.DEFINE(syntax, name, default, help, flag_values, syntax, required=required, **args)


def DEFINE_optimizer(
    name: str,
    default: str | None,
    help: str,
    flag_values: flags.FlagValues = flags.FLAGS,
    required: bool = False,
    **args: Any,
) -> flags.FlagHolder:
    """Defines a flag whose value is a function that builds a new optimizer.

    Call the value inside the strategy's scope, with `learning_rate=` if that is another flag.

    Args:
        name: The flag's name.
        default: Text for `parse_optimizer`, or None.
        help: What the flag is for. The syntax and the known names are added to it.
        flag_values: Where to register the flag.
        required: Whether the flag must be given.
        **args: Passed to `absl.flags.DEFINE`, as `short_name` is.

    Returns:
        The flag's holder.
    """

    def parse(value: Any) -> Any:
        parsed = isinstance(value, parsing.OptimizerFactory)
        return value if parsed else parsing.parse_optimizer(value)

    syntax = _Syntax("optimizer", parse, "a name, or a call such as Lookahead(SGD(momentum=0.9))")
    return flags.DEFINE(syntax, name, default, help, flag_values, syntax, required=required, **args)


def DEFINE_callbacks(
    name: str,
    default: str | list[str] | None,
    help: str,
    flag_values: flags.FlagValues = flags.FLAGS,
    required: bool = False,
    **args: Any,
) -> flags.FlagHolder:
    """Defines a flag whose value is a function that builds a list of new callbacks.

    As with `absl.flags.DEFINE_list`, a later use of the flag replaces an earlier one.

    Args:
        name: The flag's name.
        default: Text for `parse_callbacks` (`""` for no callbacks), a list of such texts, or None.
        help: What the flag is for. The syntax and the known names are added to it.
        flag_values: Where to register the flag.
        required: Whether the flag must be given.
        **args: Passed to `absl.flags.DEFINE`, as `short_name` is.

    Returns:
        The flag's holder.
    """

    def parse(value: Any) -> Any:
        if isinstance(value, parsing.CallbacksFactory):
            return value
        # The line break ends a comment, which would hide the texts after it.
        return parsing.parse_callbacks("\n, ".join(value) if isinstance(value, list) else value)

    syntax = _Syntax("callback", parse, "calls such as PolyakAveraging(5), ReduceLROnPlateau()")
    return flags.DEFINE(syntax, name, default, help, flag_values, syntax, required=required, **args)


def DEFINE_strategy(
    name: str,
    default: str | None,
    help: str,
    flag_values: flags.FlagValues = flags.FLAGS,
    required: bool = False,
    **args: Any,
) -> flags.FlagHolder:
    """Defines a flag whose value is a name for `kerasx.distribute.get_strategy`.

    Args:
        name: The flag's name.
        default: One of `kerasx.distribute.STRATEGIES`, or None.
        help: What the flag is for. The names are added to it.
        flag_values: Where to register the flag.
        required: Whether the flag must be given.
        **args: Passed to `absl.flags.DEFINE`, as `short_name` is.

    Returns:
        The flag's holder.
    """
    parser, serializer = _StrategyParser(distribute.STRATEGIES), flags.ArgumentSerializer()
    help = f"<{'|'.join(distribute.STRATEGIES)}>: {help}"
    return flags.DEFINE(
        parser, name, default, help, flag_values, serializer, required=required, **args
    )


class _Syntax(flags.ArgumentParser, flags.ArgumentSerializer):
    def __init__(self, kind: str, parse: Callable[[Any], Any], example: str) -> None:
        self._kind = kind
        self._parse = parse
        self.syntactic_help = f"{example}; names: {', '.join(sorted(_names.CLASSES[kind]))}"

    def parse(self, argument: Any) -> Any:
        return self._parse(argument)

    def serialize(self, value: Any) -> str:
        return describe(value)

    def flag_type(self) -> str:
        return self._kind


class _StrategyParser(flags.EnumParser):
    def parse(self, argument: str) -> str:
        return _names.find_name("strategy", str(argument).strip().strip("'\""), self.enum_values)
