"""The node agent: finds the GPUs, confines each task, and frees its GPUs once it is gone."""
