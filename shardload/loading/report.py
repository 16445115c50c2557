"""What a load did on this rank."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    bytes_read: int
    """Of weights, from storage, by this rank."""
    seconds: float
    kernel: str
    """The decoder that ran: native-avx2, native-portable or torch."""
    replicated: tuple[str, ...] = field(default=(), repr=False)
    """From `load_shard`: the weights that are whole because no rule covers them."""

    # From `load_into`. Each stored weight is in exactly one of the first four.
    loaded: tuple[str, ...] = field(default=(), repr=False)
    elsewhere: tuple[str, ...] = field(default=(), repr=False)
    """Only other ranks hold it."""
    skipped: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Left out on purpose, each with the reason."""
    unexpected: tuple[str, ...] = ()
    """No rank has a place for it."""
    missing: tuple[str, ...] = ()
    """The destination's names that the checkpoint has nothing for. They are left as they were."""
