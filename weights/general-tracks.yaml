# Paths are relative to the directory that remake.sh is given.
task: tagging
start_from: general-tracks-v1
data:
  train: [taught]
  val: fast/val
  classes: [QCD, Hbb, Hcc, Hgg, H4q, Hqql, Zqq, Wqq, Tbqq, Tbl]
preprocessing:
  min_pt: 0.05
  features:
    charge: {value: part_charge, center: 0, scale: 1}
    charged_hadron: {value: part_isChargedHadron, center: 0.5, scale: 1}
    neutral_hadron: {value: part_isNeutralHadron, center: 0, scale: 1}
    photon: {value: part_isPhoton, center: 0.3, scale: 1}
    electron: {value: part_isElectron, center: 0, scale: 0.5}
    muon: {value: part_isMuon, center: 0, scale: 0.5}
    # A vertex shows in how impact parameters follow the tracks' directions, whose signs the network cannot see.
    dphi: {value: abs(part_charge) * arcsinh(50 * part_dphi), center: 0, scale: 2}
    deta: {value: abs(part_charge) * arcsinh(50 * part_deta), center: 0, scale: 2}
    d0: {value: arcsinh(20 * part_d0val), center: 0, scale: 1.5}
    dz: {value: arcsinh(20 * part_dzval * sign(jet_eta)), center: 0, scale: 1.5}
    d0_size: {value: abs(20 * part_d0val), transform: log, center: 0.5, scale: 1}
    d0_significance: {value: abs(part_d0val / part_d0err), transform: log, center: 0.5, scale: 1}
    dz_significance: {value: abs(part_dzval / part_dzerr), transform: log, center: 0.5, scale: 1}
    significance: {value: "hypot(part_d0val / part_d0err, part_dzval / part_dzerr) / 3", transform: tanh, center: 0, scale: 0.5}
    flight_phi: {value: part_d0val * part_dphi / (part_dphi**2 + 1e-4), transform: log, center: 0, scale: 1.5}
    flight_eta: {value: part_dzval * sign(jet_eta) * part_deta / (part_deta**2 + 1e-4), transform: log, center: 0, scale: 1.5}
    phi: {value: part_dphi, center: 0, scale: 0.15}
    eta: {value: part_deta, center: 0, scale: 0.15}
    weighted_charge: {value: part_charge * sqrt(part_pt / jet_pt), center: 0, scale: 0.15}
    # Far from the beam, as for kaons, d0 comes from the track's curvature: charge times radius squared over pT.
    bent: {value: part_charge * arcsinh(5 * part_d0val), center: 0, scale: 1}
    radius: {value: part_charge * part_d0val * part_pt / 10, transform: log, center: 0, scale: 1}
augment: {scale: 0.02, lost_tracks: 0.05, threshold: 1.0, splits: 0.05, soft: 60, clean: 0.9}
distil:
  teacher: columns:QCD=p_QCD,Hbb=p_Hbb,Hcc=p_Hcc,Hgg=p_Hgg,H4q=p_H4q,Hqql=p_Hqql,Zqq=p_Zqq,Wqq=p_Wqq,Tbqq=p_Tbqq,Tbl=p_Tbl
  share: 1
  temperature: 1.5
train:
  epochs: 5
  batch_size: 512
  optimiser: muon
  learning_rate: 2.0e-3
  weight_decay: 0.02
  average: 0.997
