# Monomials on a Harmonic Network, as in the thesis's Table 3.1.
base: rotated-mnist
model:
  backbone: harmonic
  fields: [8, 8, 16, 16, 35, 35]
  kernels: [5, 4, 5, 4, 5, 5]
  integration: monomials
