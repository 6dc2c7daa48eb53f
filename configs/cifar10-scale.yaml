# Scale-II-WRN28-10 (Tables B.11 and B.14).
base: cifar10
model: {symmetry: scales, integration: local_sum, block_dropout: 0.2}
