"""Finds the layer, the culprit and the cause when a distributed PyTorch job cannot start."""

__version__ = "0.1.0"
