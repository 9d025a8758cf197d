"""The adapter for any program that prints its figures."""
