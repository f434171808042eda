"""Prometheus metrics: those counted as the writer works, and those read off the state."""
