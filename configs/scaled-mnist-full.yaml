# The thesis's II-DISCO (Tables B.5 and B.6), for a GPU.
base: scaled-mnist
data: {rescaling: 2}
model:
  scales: [1, 1.26, 1.59, 2]
  fields: [32, 63, 95]
  integration: local_sum
  selection: {pool: 25}
  hidden: 256
  dropout: 0.1
train:
  epochs: 60
  batch_size: 128
  learning_rate: 5.0e-3
  weight_decay: 0
  schedule: steps
  decay_at: [0.333, 0.667]
