"""Hands out GPUs, has the kernel enforce it, and remembers who held what.

The command line and the REST routes are the public surface. These modules are not.
"""

__version__ = "0.1.0"
