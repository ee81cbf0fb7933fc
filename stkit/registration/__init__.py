"""How slices lie on each other, on arrays: features, pose search, warps, verdicts, transforms and series."""
