"""Tracing: which module, line and selectors each equation belongs to."""
