"""Module libraries: one adapter for each, and the tracker that opens a scope around each module call."""
