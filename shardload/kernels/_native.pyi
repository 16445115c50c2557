HAS_AVX2: int
JOB_BYTES: int

def decode(staging: memoryview, jobs: bytes, use_avx2: bool, /) -> tuple[int, int]: ...
