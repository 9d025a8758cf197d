"""The choice of the GPUs that a run uses, and the checks of the machine."""
