# A plain WRN16-8, with the hyperparameters of the thesis's Appendix B.2.3. Set data.photos=stl10/
base: cifar10
data: {dataset: stl10, val_size: 200, cutout: 32}
model: {fields: [32, 128, 256, 512], kernels: [3, 2, 2, 2], blocks: 2, hidden: 512}
train: {epochs: 1000, batch_size: 96, decay_at: [0.3, 0.4, 0.6, 0.8]}
