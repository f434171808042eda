"""Confining a claim's processes, and denying them every GPU but their own."""
