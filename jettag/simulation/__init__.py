"""Jet samples from Pythia, Delphes and FastJet."""
