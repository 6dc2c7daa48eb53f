# The baseline without symmetry for sl3-equivariant.
base: sp4-mlp
data:
  algebra: sl3
  target: brackets
model:
  width: 512
