# The paper's model on its sp(4) regression. The schedule is shorter than the paper's: see docs/algebra-benchmarks.md.
task: regression
data:
  algebra: sp4
  target: released  # or equation-6
model:
  kind: reln
  width: 256
train:
  epochs: 60
  batch_size: 100
  learning_rate: 5.0e-3
  schedule: cosine
  max_gradient_norm: 1.0
