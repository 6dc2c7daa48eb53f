# The baseline without symmetry, with the paper's hyperparameters. The wider variant is model.width=386.
base: platonic
model:
  kind: mlp
train:
  epochs: 50
  learning_rate: 1.0e-4
  schedule: constant
  max_gradient_norm: null
