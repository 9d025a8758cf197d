"""The former place of report/study.py."""

from benchlock.report import study as sheet

__all__ = ["sheet"]
