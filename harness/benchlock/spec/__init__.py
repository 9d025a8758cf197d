"""The data that benchlock reads and writes, and its errors."""
