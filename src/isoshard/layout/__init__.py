"""Which rank holds which elements. Pure arithmetic: no torch, no processes."""
