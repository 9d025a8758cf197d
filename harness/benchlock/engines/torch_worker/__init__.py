"""The worker that runs in the engine's Python, and so imports nothing else from benchlock.

The module `job` does not need torch, and benchlock imports it too.
"""
