task: tagging
start_from: top-reln-plus
train:
  epochs: 5
  batch_size: 128
  learning_rate: 5.0e-4
  weight_decay: 0.01
  schedule: cosine
  select: loss
