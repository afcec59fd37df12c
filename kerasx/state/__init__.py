"""What the state of a run consists of, and snapshots of it in memory."""
