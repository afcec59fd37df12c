"""What callbacks add to the compiled step: the rate, hyperparameters and averages."""
