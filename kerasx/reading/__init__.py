"""Where `fit` is in its data, and how a new process gets there again."""
