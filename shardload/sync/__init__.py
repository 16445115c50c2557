"""Sending a trainer's weights to its servers, on a schedule that is fixed once.

Read `sync.py` and `build.py` first. `build` passes through the other files in the order of one sync.
"""
