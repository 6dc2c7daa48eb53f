base: top-reln
data:
  val_fraction: 0.02
train:
  epochs: 10
  batch_size: 256
  schedule: cosine
  select: loss
