# jettag's invariant transformer. Set the input on the command line: data.train=train.h5 data.val=val.h5 data.test=test.h5
task: tagging
model:
  name: plus
  width: 64
  blocks: 4
  heads: 4
train:
  epochs: 10
  batch_size: 128
  optimiser: muon
  learning_rate: 3.0e-3
  weight_decay: 0.05
  schedule: cosine
  select: loss
