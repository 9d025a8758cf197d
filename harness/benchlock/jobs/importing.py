"""`benchlock import`."""

from benchlock.bundle.importers.result import import_file

__all__ = ["import_file"]
