# Digits shrunk to between 0.3 and 1 times their size.
base: rotated-mnist
data:
  variant: scaled
model:
  backbone: pooled
  upsample: 2
  symmetry: scales
  integration: monomials
  fields: [8, 16, 32]
  kernels: [6, 6, 7]
