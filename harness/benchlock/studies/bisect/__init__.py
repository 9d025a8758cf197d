"""`benchlock bisect` finds the commit that changed an engine's speed."""
