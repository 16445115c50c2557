"""Runs `shardload export`, so that torchrun can start it as `-m shardload.export`."""

import sys

from shardload.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
