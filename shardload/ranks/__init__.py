"""Everything that uses torch.distributed: gathering from all ranks, and failing on all of them together."""
