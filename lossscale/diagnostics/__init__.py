"""Why half precision failed and what to do about it: `analyze` and `History`."""
