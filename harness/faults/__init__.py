"""Real processes under seeded faults, and a check of what their callers were told."""
