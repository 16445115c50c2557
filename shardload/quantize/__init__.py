"""Turning a source's values into the stored parts of any encoding, on the ranks that hold those values.

Exports, syncs and `load_into` all go through `encoder.py`. `fitting.py` has the rule that decides the bits.
"""
