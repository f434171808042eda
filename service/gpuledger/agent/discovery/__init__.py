"""Finding a node's GPUs: from the driver, from a saved dump, or made up."""
