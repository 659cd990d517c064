"""Settings of the whole process, which a library must leave alone and a command may choose."""

import ctypes
import os
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_process() -> None:
    """Call before torch is imported."""
    # Intel's matrix library otherwise rounds differently on different numbers of threads.
    os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        # Keep freed feature maps for the next step. The kernel would zero each page anew.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
