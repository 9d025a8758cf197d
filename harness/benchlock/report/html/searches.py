"""The former place of `charts_of`."""

from benchlock.report.study import charts_of as of

__all__ = ["of"]
