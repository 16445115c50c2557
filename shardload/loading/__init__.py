"""Threads and buffers. Every way in makes `Target`s, and one executor fills them."""
