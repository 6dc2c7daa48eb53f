# Follows Delphes's ATLAS card. The Top-Tagging set was made with an early form of it, in which one layer of
# coarse towers measures both photons and hadrons.
module Calorimeter Towers {
  set ParticleInputArray ParticlePropagator/stableParticles
  set TrackInputArray TrackMerger/tracks
  set EtaPhiBins $::HCal::EtaPhiBins
  set SmearTowerCenter true
  foreach layer {ECal HCal} {
    set ${layer}ResolutionFormula [set ::${layer}::ResolutionFormula]
    set ${layer}EnergyMin [set ::${layer}::EnergyMin]
    set ${layer}EnergySignificanceMin 1.0
  }
  foreach {code electromagnetic} $::ECal::EnergyFraction {same hadronic} $::HCal::EnergyFraction {
    add EnergyFraction $code [list $electromagnetic $hadronic]
  }
}
set EFlowMerger::InputArray {Towers/eflowTracks Towers/eflowPhotons Towers/eflowNeutralHadrons}
