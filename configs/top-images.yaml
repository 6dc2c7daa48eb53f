# A jet-image tagger that is invariant under rotations and flips about the jet's axis.
task: tagging
model:
  name: images
  symmetry: rotations_and_flips
  angles: 4
  integration: global_sum
train:
  epochs: 10
  batch_size: 32
  learning_rate: 5.0e-3
  weight_decay: 0.05
  schedule: cosine
  select: loss
