"""The harness, which walks a plan's schedule and writes the run folder."""
