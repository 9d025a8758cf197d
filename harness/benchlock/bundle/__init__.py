"""Bundles, which are run folders that have been packed and signed."""
