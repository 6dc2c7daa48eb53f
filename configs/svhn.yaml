# A plain WRN16-4, with the hyperparameters of the thesis's Appendix B.2.1.1. Set data.photos=svhn/
task: photos
data: {dataset: svhn, augment: false}
model:
  backbone: wide_resnet
  symmetry: none
  integration: mean
  fields: [16, 64, 128, 256]
  kernels: [3, 3, 2, 2]
  block_dropout: 0.4
  hidden: 256
train:
  epochs: 160
  batch_size: 128
  optimiser: sgd
  learning_rate: 0.01
  weight_decay: 5.0e-4
  schedule: steps
  decay_at: [0.5, 0.75]
  select: accuracy
