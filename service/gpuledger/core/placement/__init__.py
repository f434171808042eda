"""Which node and which GPUs. All of this reads the stock, and never writes."""
