"""Writing any checkpoint in another format, a tile at a time."""
