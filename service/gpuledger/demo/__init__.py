"""A simulated fleet for `gpuledger demo`. Its users and agents are made up; the ledger is real."""
