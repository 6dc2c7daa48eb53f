base: top.yaml
start_from: top-reln-plus-tiny-v1
train: {epochs: 3, learning_rate: 1.5e-3}
