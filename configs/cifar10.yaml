# A plain WRN28-10, with the hyperparameters of the thesis's Appendix B.2.2. Set data.photos=cifar10/
base: svhn
data: {dataset: cifar10, augment: true}
model: {fields: [16, 160, 320, 640], blocks: 4, block_dropout: 0.3, hidden: 640}
train: {epochs: 200, learning_rate: 0.1, decay_at: [0.3, 0.6, 0.8], decay: 0.2}
