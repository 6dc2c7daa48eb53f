"""Shipped sbatch scripts."""
