base: top-reln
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
  schedule: cosine
