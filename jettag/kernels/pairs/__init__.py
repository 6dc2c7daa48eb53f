"""Message passing of `LorentzNet` over all node pairs: edge-list, dense and fused backends."""
