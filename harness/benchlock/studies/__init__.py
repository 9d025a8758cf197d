"""The strategies of the studies, as pure functions of the rounds that have ended."""
