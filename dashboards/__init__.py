"""Panel views of saved results, one a file. They read and never fit. `stkit.serve` loads them."""
