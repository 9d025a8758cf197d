"""The adapter for llama.cpp's programs."""
