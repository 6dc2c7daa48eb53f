"""Processes, devices, Slurm, atomic output, retries, kernel compilation and progress reporting."""
