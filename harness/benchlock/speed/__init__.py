"""The speed to expect of a model on a machine, and the verdict on a measured speed."""
