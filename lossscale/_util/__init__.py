"""Helpers for pytrees, paths, NNX graphs and argument checks."""
