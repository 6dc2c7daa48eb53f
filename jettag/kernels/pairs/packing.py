"""`MessageWeights` as one matrix: the layout in which the fused kernels read weights and write gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from jettag.kernels.pairs.reference import MessageWeights

# Row indices. W_message starts at the row MATRICES, and is followed by W_shift if the block has one.
W0, W1, MESSAGE_BIAS, GATE, GATE_BIAS, SHIFT_BIAS, COEFFICIENT, MATRICES = range(8)


def pack_weights(weights: MessageWeights) -> Tensor:
    """Concatenate `weights` to (MATRICES + width, width), or to (MATRICES + 2·width, width) with φx."""
    width = len(weights.message)
    gate_bias = F.pad(weights.gate_bias[None], (0, width - 1))
    rows = [weights.invariants, weights.message_bias[None], weights.gate, gate_bias]
    if weights.shift is None or weights.shift_bias is None or weights.coefficient is None:
        return torch.cat([*rows, gate_bias.new_zeros(2, width), weights.message])
    return torch.cat([*rows, weights.shift_bias[None], weights.coefficient, weights.message, weights.shift])


def has_shift_weights(packed_weights: Tensor) -> bool:
    """Return whether the result of `pack_weights` includes φx."""
    return len(packed_weights) > MATRICES + packed_weights.shape[1]
