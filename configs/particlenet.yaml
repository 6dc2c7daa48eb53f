# ParticleNet, as a baseline on the standard kinematic features. The hyperparameters are not tuned.
#   jettag train particlenet data.train=train.root --out runs/particlenet
task: tagging
model:
  name: particlenet
  standard_features: true
train:
  epochs: 20
  batch_size: 128
  optimiser: adamw
  learning_rate: 1.0e-3
  weight_decay: 0.01
  max_gradient_norm: 1.0
  schedule: cosine
  select: loss
