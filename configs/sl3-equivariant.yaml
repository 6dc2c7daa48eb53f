# Lie Neurons' equivariant regression of [[X, Y], Y] + [Y, X].
base: sl3-invariant
data:
  target: brackets
model:
  blocks: [bracket, bracket]
train:
  epochs: 10
  learning_rate: 1.0e-3
  max_gradient_norm: 0.1
