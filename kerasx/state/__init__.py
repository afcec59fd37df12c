"""What a run consists of, and the folder that keeps it."""
