# Fine-tune a pretrained model, inheriting its network and preprocessing. Set start_from=MODEL to choose it.
task: tagging
start_from: general
train:
  epochs: 5
  batch_size: 32
  learning_rate: 2.0e-4
  weight_decay: 0.01
  schedule: cosine
  select: loss
