"""`kerasx.Model`, and `kerasx.Trainer` with its plans and its step."""
