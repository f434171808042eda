"""A node that Slurm runs: its jobs are recorded, and nothing is enforced."""
