"""Containers: the place that confines them, and following them through their engine."""
