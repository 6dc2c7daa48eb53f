# E(2)-II-WRN28-10 (Tables B.11 and B.13).
base: cifar10
model:
  symmetry: rotations_and_flips
  integration: local_sum
  fields: [4, 40, 113, 226]
  stage_angles: [8, 8, 4, 4]
  block_dropout: 0.1
train: {batch_size: 96, learning_rate: 5.0e-3, weight_decay: 5.0e-3}
