# Digits at any angle. Set data.digits=mnist/
task: digits
data:
  variant: rotated
model:
  symmetry: rotations
  integration: global_sum
train:
  epochs: 20
  batch_size: 32
  learning_rate: 1.0e-2
  weight_decay: 0.5
  schedule: cosine
  select: loss
