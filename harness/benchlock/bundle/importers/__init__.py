"""This package reads the output of llama.cpp's benchmark tools as a benchlock result."""
