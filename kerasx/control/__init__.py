"""Monitors and rules: decisions from a metric, in plain Python."""
