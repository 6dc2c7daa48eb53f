# Scale-II-WRN16-8 (Tables B.15 and B.18).
base: stl10
model: {symmetry: scales, integration: local_sum}
train: {learning_rate: 0.05, weight_decay: 1.0e-3}
