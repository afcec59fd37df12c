"""A run on disk: its checkpoints, the stores that hold them, and the settings that they record."""
