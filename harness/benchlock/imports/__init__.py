"""Reading what llama-bench printed, as people paste it."""
