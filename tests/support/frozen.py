"""Importing this hides all that exists so far from the garbage collector. Libraries make a million objects."""

import gc

gc.collect()
gc.freeze()
