# The baseline without symmetry. The paper's wider variant is model.width=512.
base: sp4
model:
  kind: mlp
train:
  max_gradient_norm: 0.1
