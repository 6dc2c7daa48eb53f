# E(2)-II-WRN16-8 (Tables B.15 and B.17). Its last stage keeps only the flips.
base: stl10
model:
  symmetry: rotations_and_flips
  integration: local_sum
  fields: [4, 32, 90, 362]
  stage_angles: [8, 8, 4, 1]
  block_dropout: 0.1
train: {learning_rate: 2.0e-3, weight_decay: 1.0e-2}
