"""What happens before a run: models, stacks and runtimes."""
