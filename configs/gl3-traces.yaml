# tr X · tr Y on gl(3), which the Killing form (model.form=killing) cannot express.
base: sp4
data:
  algebra: gl3
  target: traces
model:
  width: 64
  identity: true  # B̃(X, I) = 3 tr X
train:
  epochs: 30
  learning_rate: 1.0e-2
  max_gradient_norm: 0.1
