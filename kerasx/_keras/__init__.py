"""Every use of what Keras does not promise. Each is looked up late, and guarded."""
