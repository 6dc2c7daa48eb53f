# Lie Neurons' invariant regression: the sp(4) model and target, on sl(3).
base: sp4
data:
  algebra: sl3
