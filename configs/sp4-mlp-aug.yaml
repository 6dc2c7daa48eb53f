# The baseline, trained on 5,000 pairs and one conjugate of each.
base: sp4-mlp
data:
  augment: true
