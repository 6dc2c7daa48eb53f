# The most accurate sp(4) model: matrix products, their traces, and a learned polynomial of those.
base: sp4
model:
  kind: product
  width: 16
train:
  epochs: 300
  learning_rate: 1.0e-2
  max_gradient_norm: 0.1
