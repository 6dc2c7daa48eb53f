# E(2)-II-WRN16-4 (Tables B.7 and B.9).
base: svhn
model: {symmetry: rotations_and_flips, integration: local_sum, fields: [4, 16, 32, 64], block_dropout: 0.5}
train: {learning_rate: 5.0e-3, weight_decay: 5.0e-3}
