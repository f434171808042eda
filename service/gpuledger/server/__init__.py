"""The service: one writer, its timers and leadership, and the REST routes."""
