"""Attention, input features and the fused CPU encoder of `InvariantTransformer` (top-reln-plus)."""
