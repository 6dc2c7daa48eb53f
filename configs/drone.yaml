# ReLN on velocities and log C, with the paper's isotropic noise (Eq. 45). See docs/drone.md.
task: drone
data:
  noise: isotropic
  train_faults: [none, gaps, miscalibrated, heavy_tails]
model:
  kind: reln  # or vn, resnet
  covariance: log  # or plain, none
  width: 8
  fit: true
  smoother: true
train:
  epochs: 1
  batch_size: 8
  learning_rate: 1.0e-2
  schedule: cosine
  max_gradient_norm: 0.1
  select: ate
