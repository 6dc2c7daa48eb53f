"""Training data: jets that are decoded once, cached, split, reweighted and shuffled."""
