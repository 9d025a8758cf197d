"""Sensors and facts of the machine that does the work."""
