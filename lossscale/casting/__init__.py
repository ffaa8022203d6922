"""Dtype policies, and the interpreter behind `autocast`."""
