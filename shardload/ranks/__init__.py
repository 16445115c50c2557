"""Everything that talks to torch.distributed: gather this, and fail together."""
