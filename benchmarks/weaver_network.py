"""The benchmarks' Particle Transformer as a network file for the `weaver` command, which trims padding."""

from peers import build_weaver_transformer

DATA_CONFIG = """
new_variables:
  mask: ak.ones_like(part_energy)
  log_pt: np.log(np.hypot(part_px, part_py))
  log_energy: np.log(part_energy)
  qcd: label == 0
  top: label == 1
inputs:
  features: {length: 128, pad_mode: wrap, vars: [log_pt, log_energy]}
  vectors: {length: 128, pad_mode: wrap, vars: [part_px, part_py, part_pz, part_energy]}
  pf_mask: {length: 128, vars: [mask]}
labels: {type: simple, value: [qcd, top]}
"""


def get_model(data_config=None, **options):
    return build_weaver_transformer(features=2, classes=2), {}
