"""Pure functions from samples to metrics, checks and statuses."""
