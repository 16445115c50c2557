"""One way for every load: describe boxes lazily, compile copies of them into a program, and run it."""
