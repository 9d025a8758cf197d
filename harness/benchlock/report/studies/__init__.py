"""A study as its answer, and a table of its rounds."""
