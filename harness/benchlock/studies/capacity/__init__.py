"""`benchlock capacity` finds the highest load that a server handles within latency limits."""
