# Quark against gluon jets in EnergyFlow's files, with particle IDs.
#   jettag fetch quark-gluon
#   jettag train quark-gluon data.train=quark-gluon --out runs/quark-gluon
base: top-reln-plus
data:
  classes: [gluon, quark]
preprocessing:
  features:
    pid: {transform: pdg_id}
