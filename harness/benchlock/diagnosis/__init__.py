"""Why a figure is slow: the known causes, and the evidence that a run holds for each."""
