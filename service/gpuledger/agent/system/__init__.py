"""Thin wrappers of Linux: processes, pidfds, device nodes and locks. Also polling and text."""
