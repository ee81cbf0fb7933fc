"""Array utilities that the other packages share: neighbours, row operations, sampling and threads."""
