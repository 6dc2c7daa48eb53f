# Digits shrunk to between 0.3 and 1 times their size.
base: rotated-mnist
data:
  variant: scaled
model:
  symmetry: scales
  integration: monomials
  fields: [12, 16, 32]
  kernels: [6, 4, 3]
