"""From staged bytes to values: C for CPUs, and plain torch, with the same bits, for everything else."""
