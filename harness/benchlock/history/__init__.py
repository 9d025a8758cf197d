"""The index of the user's past runs, and the changes of speed that it shows."""
