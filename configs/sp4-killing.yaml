# Lie Neurons: the same network with the Killing form.
base: sp4
model:
  form: killing
