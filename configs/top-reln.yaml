# The ReLN paper's top tagger (Eq. 38; 84,199 parameters) with its training hyperparameters.
# Set the input on the command line: data.train=train.h5 data.val=val.h5 data.test=test.h5
task: tagging
model:
  name: lorentznet
  invariants: reln
  width: 48
  blocks: 5
train:
  epochs: 35
  batch_size: 128
  learning_rate: 1.0e-3
  weight_decay: 0.01
  schedule: lorentznet
  select: accuracy
