"""What models are made of, as tables: the meaning of names, and the sizes that a config gives."""
