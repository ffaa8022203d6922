"""Deciding how each operation runs. Nothing here builds a program."""
