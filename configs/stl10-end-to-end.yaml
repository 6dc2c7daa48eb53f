# The E(2) and the scale stream, each narrower by √2, trained from scratch under one head (§5.4.4.5).
base: stl10-e2
streams:
  - backbone: wide_resnet
    symmetry: rotations_and_flips
    integration: local_sum
    fields: [3, 23, 64, 256]
    kernels: [3, 2, 2, 2]
    stage_angles: [8, 8, 4, 1]
    block_dropout: 0.1
    hidden: 363
  - backbone: wide_resnet
    symmetry: scales
    integration: local_sum
    fields: [23, 91, 182, 363]
    kernels: [3, 2, 2, 2]
    block_dropout: 0.3
    hidden: 363
