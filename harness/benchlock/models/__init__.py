"""This package finds, downloads, inspects and converts the weights of models."""
