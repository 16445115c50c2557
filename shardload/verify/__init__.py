"""The independent decoders behind `--verify`. They share no reading or decoding code with the loader."""
