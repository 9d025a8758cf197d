"""The text formats: the terminal, Markdown, llama-bench's table, and exports for programs."""
