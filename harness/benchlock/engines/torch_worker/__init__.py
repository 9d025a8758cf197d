"""The worker that runs in the engine's Python, and so imports nothing else from benchlock.

`job` and `choices` do not need torch, and benchlock imports them too.
"""
