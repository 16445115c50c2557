"""`torchrun --nproc-per-node N -m shardload.export SOURCE DEST --format F`, or the same as one process."""

import sys

from shardload.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
