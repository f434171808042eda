"""GPUs from saved `nvidia-smi` output or a doctor's report, for `--inventory` and `--topology`."""
