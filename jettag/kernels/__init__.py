"""Optimised CPU (Numba) and GPU (Triton) operators, each beside its reference implementation."""

import os

import torch

# Without this setting, Triton 3.9 prints a warning, and later releases do not use fused multiply-adds.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

# OpenMP threads do not survive a fork, so a child process that waited for them would hang.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
