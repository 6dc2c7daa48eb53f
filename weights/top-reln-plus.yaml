base: top.yaml
start_from: top-reln-plus-v2
train: {epochs: 3, learning_rate: 7.0e-4}
