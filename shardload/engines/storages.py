"""The memory under an engine's tensors. A storage is known by its address."""

import torch

_SAMPLED_BYTES = 4096


def address_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of a tensor's whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return enough bytes of a tensor's storage to tell later whether it has been repacked."""
    contents = storage_bytes(tensor)
    return contents[:: len(contents) // _SAMPLED_BYTES | 1].clone()
