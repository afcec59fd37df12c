"""The way into `fit`: the call, its run, and the order of its callbacks."""
