"""`tune` and `bisect`: their questions, and the runs of their rounds."""
