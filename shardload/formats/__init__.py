"""One producer per file, each describing its weights as an `Encoding`."""
