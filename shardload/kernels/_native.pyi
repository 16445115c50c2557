import numpy as np

HAS_AVX2: int
JOB_BYTES: int
OPERATION_BYTES: int

def run(
    staging: int, operations: bytes, jobs: np.ndarray, addresses: np.ndarray, use_avx2: bool, /
) -> tuple[int, int]: ...
def read(descriptor: int, reads: np.ndarray, staging: int, addresses: np.ndarray, readers: int, /) -> None: ...
def encode(*addresses_and_sizes: int) -> tuple[float, float]: ...
