# The paper's model on the Platonic solids. The schedule is shorter than the paper's: see docs/algebra-benchmarks.md.
task: platonic
model:
  kind: reln
  width: 256
train:
  epochs: 20  # of 100 steps
  batch_size: 100
  learning_rate: 1.0e-3
  schedule: cosine
  max_gradient_norm: 1.0
