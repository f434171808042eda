"""Finding what a node has. A source gives a Survey, and hardware.py makes the inventory of it."""
