# The same flights, with covariances that are elongated and change quickly, as a visual odometer's do.
base: drone
data:
  noise: anisotropic
