"""The harness: walks a plan's schedule and writes the run folder."""
