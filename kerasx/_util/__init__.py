"""Helpers that know nothing of training: argument checks, configs, paths and variables."""
