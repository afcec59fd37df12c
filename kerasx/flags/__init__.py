"""absl flags whose values are schedules, optimizers, callbacks and strategies.

Importing this defines no flags.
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
