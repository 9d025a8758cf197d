"""The host's pipeline: read, survey, resolve, provide, measure and finish. See pipeline.py."""
