"""The way into `fit`, the training loop, and the order of callbacks."""
