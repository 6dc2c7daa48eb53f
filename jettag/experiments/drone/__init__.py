"""Estimation of a drone's trajectory from noisy velocities and their covariances."""
