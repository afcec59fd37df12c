"""Every use of a private Keras attribute. `tests/test_private.py` fails when one changes."""
