# The paper's set-up (Appendix G.4): the displacement over the last second, with a squared error.
base: drone-anisotropic
model:
  causal: true
train:
  batch_size: 24
