"""Real parts for the tests and the benchmarks: a private Postgres, and gpuledger's processes."""
