"""Importing this makes torch safe to use from several threads in a fork.

torch makes its thread pool again at its first use after a fork, without a lock. So the fork's only thread does that.
"""

import os

import torch

os.register_at_fork(after_in_child=lambda: torch.set_num_threads(torch.get_num_threads()))
