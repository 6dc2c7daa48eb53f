# LorentzNet's edge invariants at the size of top-reln (84,199 parameters).
base: top-reln
model:
  invariants: minkowski
