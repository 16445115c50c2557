import numpy as np

def read(
    descriptor: int,
    reads: np.ndarray,
    staging: int,
    addresses: np.ndarray,
    readers: int,
    direct: tuple[int, int, int] = ...,
    bounce: int = ...,
    bounce_bytes: int = ...,
    /,
) -> None: ...
def direct_alignment(descriptor: int, /) -> tuple[int, int] | None: ...
def is_cold(descriptor: int, offset: int, length: int, /) -> bool: ...
def parse_header(text: bytes, /) -> tuple[list[str], dict[bytes, int], bytes, bytes | None] | None: ...
