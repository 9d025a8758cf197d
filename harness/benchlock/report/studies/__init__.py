"""The reports of the studies: each has an answer and a table of its rounds."""
