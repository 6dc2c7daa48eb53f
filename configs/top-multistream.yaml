# Two trained taggers, frozen, under one new head. The first sets the head's width.
task: tagging
streams:
  images: runs/images
  graph: top-reln-plus
train:
  epochs: 2
  batch_size: 128
  learning_rate: 5.0e-3
  weight_decay: 0.01
  schedule: cosine
  select: loss
