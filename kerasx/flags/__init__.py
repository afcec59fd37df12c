"""absl flags whose values are schedules, optimizers, callbacks and strategies.

Importing this defines no flags.

Write a value as you would write the call in Python. The text is parsed, never executed. It may hold
numbers, strings, `True`, `False`, `None`, lists, tuples, dicts and the accepted class names, in at
most 10,000 characters and 20 levels of nesting. The parser also accepts:

- any letter case or underscores in names and keywords: `cosine_annealing_lr(0.1, t_max=100)`;
- a class without parentheses: `adam`;
- a word without quotes, where the argument is a string: `ReduceLROnPlateau(mode=max)`;
- extra white space, a trailing comma, and a `# comment` at the end of a line;
- quotes around the whole value, which a shell removes but a flag file does not.

A line break does not replace a comma. In a path, write `/` in place of a backslash. Where kerasx
and Keras have a class of the same name and kind, you get kerasx's. So `ExponentialDecay` is Keras's
schedule in a schedule flag, and kerasx's callback in a callbacks flag.

Schedules and callbacks are checked in full when the flags are parsed. Of an optimizer, only the
names, the keywords, the learning rate and the types of a Keras optimizer's arguments are checked.
Building it would create tensors, after which TensorFlow refuses to start a multi-worker strategy or
to split a device.

Save a flag file as UTF-8 without a byte-order mark, or absl takes its first line for a positional
argument. To catch that, have `main` raise an error if `argv[1:]` is not empty.
"""

from kerasx.flags.definitions import (
    DEFINE_callbacks,
    DEFINE_optimizer,
    DEFINE_schedule,
    DEFINE_strategy,
)
from kerasx.flags.parsing import parse_callbacks, parse_optimizer, parse_schedule

__all__ = [
    "DEFINE_callbacks",
    "DEFINE_optimizer",
    "DEFINE_schedule",
    "DEFINE_strategy",
    "parse_callbacks",
    "parse_optimizer",
    "parse_schedule",
]
