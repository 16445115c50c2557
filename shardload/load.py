"""`torchrun --nproc-per-node N -m shardload.load CKPT ...`, or the same as one process."""

import sys

from shardload.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["load", *sys.argv[1:]]))
