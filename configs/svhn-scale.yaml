# Scale-II-WRN16-4 (Tables B.7 and B.10).
base: svhn
model: {symmetry: scales, integration: local_sum}
train: {learning_rate: 0.2, weight_decay: 1.0e-4}
