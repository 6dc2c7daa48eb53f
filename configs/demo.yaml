# The paper's tagger, trained for a minute on the bundled simulated jets.
base: top-reln
data:
  train: demo:train
  val: demo:val
  test: demo:test
train:
  max_seconds: 60
  batch_size: 32
  learning_rate: 2.0e-3
  schedule: cosine
  select: loss
