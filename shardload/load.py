"""Runs `shardload load`, so that torchrun can start it as `-m shardload.load`."""

import sys

from shardload.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["load", *sys.argv[1:]]))
