"""Stand-ins for GPUs, unreachable servers and faults."""
