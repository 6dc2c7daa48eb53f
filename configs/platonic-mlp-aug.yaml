# The baseline, with the camera rotated for each batch.
base: platonic-mlp
data:
  augment: true
