"""Model files and checkpoints, and the migrations of their earlier formats."""
