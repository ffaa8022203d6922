"""Traces a loss function, runs it one operation at a time, and measures it against float32."""
