"""The training loop that every task shares, with its checkpoints, schedules and run directory."""
