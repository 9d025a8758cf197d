from benchlock.manifest.engine_kinds import ITS_OWN, NO_SUCH  # noqa: F401
