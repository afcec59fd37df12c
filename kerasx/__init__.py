"""Training control for Keras 3 that composes, compiles, distributes and resumes."""
