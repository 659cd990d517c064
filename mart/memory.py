"""How much memory this process may take, and whether it keeps what it has freed."""

import ctypes
import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil

# From glibc's malloc.h, and its default.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _USUAL_MMAP_MAX = -1, -4, 65536
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def keep_freed_memory(keep: bool) -> None:
    """Keeping spares the kernel zeroing each page anew, but leaves gaps as large as the blocks."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0 if keep else _USUAL_MMAP_MAX)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if keep else 2**25)


def memory_limit() -> int:
    """The most bytes that this process can have: the machine's, or its container's or job's."""
    process = psutil.Process()
    own = process.memory_info()
    limits = [own.rss + psutil.virtual_memory().available + psutil.swap_memory().free]
    if psutil.LINUX:
        limits += _group_limits()
        if (addresses := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(own.rss + addresses - own.vms)
    return int(min(limits))


def _group_limits() -> list[int]:
    """Docker and SLURM limit a control group or one above it, in either version of those."""
    limits = []
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.is_file() else ():
        _, controller, name = line.split(":", 2)
        file = "memory.limit_in_bytes" if controller else "memory.max"
        for group in (own := Path(name.lstrip("/")), *own.parents):
            with suppress(OSError, ValueError):  # another controller, or `max`
                limits.append(int((_GROUPS / controller / group / file).read_text()))
    return limits
