# LorentzNet at its published size (224,072 parameters).
base: top-lorentznet-matched
model:
  width: 72
  blocks: 6
