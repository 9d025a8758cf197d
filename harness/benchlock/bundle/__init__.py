"""Bundles: a run folder, packed and signed."""
