# The thesis's II-SFCNN (Table B.1), for a GPU. It gives no widths, so these are the public E(2)-CNN's.
base: rotated-mnist
data: {train_size: 12000, epoch_samples: 12000}
model:
  backbone: pooled
  angles: 16
  fields: [24, 32, 36, 36, 64]
  kernels: [9, 6, 7, 6, 7]
  integration: monomials
  selection: {pool: 50}
  hidden: 90
  dropout: 0.45
train: {epochs: 100, learning_rate: 1.0e-3, weight_decay: 0.05}
