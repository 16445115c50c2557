"""The independent decoders behind `--verify`. They import nothing from the rest of shardload."""
