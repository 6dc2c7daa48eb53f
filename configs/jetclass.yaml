# JetClass's ten classes, with particle types and impact parameters. The hyperparameters are not tuned.
#   jettag train jetclass data.train=JetClass/train_100M data.val=JetClass/val_5M --out runs/jetclass
# For fewer classes, set for example data.classes=[QCD,Tbqq].
base: top-reln-plus
data:
  classes: [QCD, Hbb, Hcc, Hgg, H4q, Hqql, Zqq, Wqq, Tbqq, Tbl]
preprocessing:
  features:
    charge: {center: 0, scale: 1}
    isChargedHadron: {center: 0, scale: 1}
    isNeutralHadron: {center: 0, scale: 1}
    isPhoton: {center: 0, scale: 1}
    isElectron: {center: 0, scale: 1}
    isMuon: {center: 0, scale: 1}
    d0val: {transform: tanh}
    d0err: {transform: tanh}
    dzval: {transform: tanh}
    dzerr: {transform: tanh}
train:
  epochs: 5
  batch_size: 512
