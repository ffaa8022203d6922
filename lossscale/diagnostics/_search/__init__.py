"""Searches for the cause of an error and for what cures it, by running the function again."""
