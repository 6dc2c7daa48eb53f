base: top-reln
data:
  classes: [gluon, quark]
preprocessing:
  features:
    pid: {transform: pdg_id}
