"""The texts that a manifest names: prompts, sets of tasks, and conversations."""
