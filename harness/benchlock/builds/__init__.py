"""Installs and compiles engines, and builds images."""
