# ATLAS top-tagging open data. Its units (MeV) and weights are detected. The hyperparameters are not tuned.
#   jettag train atlas data.train=train.h5 data.test=test.h5 --out runs/atlas
base: top-reln-plus
data:
  val_fraction: 0.02
train:
  epochs: 10
  batch_size: 256
