"""`benchlock tune` finds the fastest settings of an engine."""
