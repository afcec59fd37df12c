"""Plots of schedules, training histories, range tests, searches and calibration, by matplotlib.

Each function draws on a new figure, or on the `ax` that you pass, and returns the axes. Your labels
and metric names are drawn as they are: `$` begins no formula.
"""

from kerasx.plots.history import plot_history
from kerasx.plots.reliability import plot_reliability
from kerasx.plots.schedules import plot_schedules
from kerasx.plots.searches import plot_range_test, plot_search

__all__ = ["plot_history", "plot_range_test", "plot_reliability", "plot_schedules", "plot_search"]
