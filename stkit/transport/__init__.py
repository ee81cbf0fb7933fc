"""Fused Gromov–Wasserstein transport on arrays, and the centre slice with its NMF."""
