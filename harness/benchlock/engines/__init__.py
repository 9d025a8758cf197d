"""The adapters that start each kind of engine and read its figures."""
