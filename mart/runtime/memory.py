"""How much memory this process may take, and whether it keeps what it has freed."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from mart.errors import UserError

# From glibc's malloc.h, and its default.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _USUAL_MMAP_MAX = -1, -4, 65536
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_TORCHS_REFUSAL = re.compile(r"DefaultCPUAllocator|std::bad_alloc")


def keep_freed_memory(keep: bool) -> None:
    """Tell glibc whether to keep large freed blocks for reuse, or return them to the system.

    Keeping them spares the kernel zeroing each page again for every large tensor. It costs memory,
    because a freed block leaves a gap of its own size. A user's `MALLOC_MMAP_MAX_` outranks this.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0 if keep else _USUAL_MMAP_MAX)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if keep else 2**25)


def memory_limit() -> int:
    """Give the most bytes that this process can have, by its machine, container or job."""
    process = psutil.Process()
    own = process.memory_info()
    limits = [own.rss + psutil.virtual_memory().available + psutil.swap_memory().free]
    if psutil.LINUX:
        limits += _group_limits()
        # `ulimit -v` and `ulimit -d` count what is reserved, used or not.
        for kind, reserved in (psutil.RLIMIT_AS, own.vms), (psutil.RLIMIT_DATA, own.data):
            allowed, _ = process.rlimit(kind)
            if allowed != psutil.RLIM_INFINITY:
                limits.append(own.rss + allowed - reserved)
    return int(min(limits))


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    """Turn a refused allocation on the host, which no estimate foresaw, into a `UserError`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch has no class of its own for this on a CPU.
        if isinstance(error, RuntimeError) and not _TORCHS_REFUSAL.search(str(error)):
            raise
        raise UserError(
            f"The run needs more memory than the {memory_limit() / 2**30:.1f} GiB that it can "
            "have. Cut large pictures into tiles or scale them down, lower the batch size, or "
            "raise the limit on memory."
        ) from error


def _group_limits() -> list[int]:
    """Give the limits of this process's control groups and those above them, in cgroups v1 or v2.

    Docker and SLURM limit memory in this way.
    """
    if not _OWN_GROUPS.is_file():
        return []
    limits = []
    for line in _OWN_GROUPS.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        file = "memory.limit_in_bytes" if controller else "memory.max"  # v2 names no controller
        own_group = Path(name.lstrip("/"))
        for group in (own_group, *own_group.parents):
            with suppress(OSError, ValueError):  # another controller, or `max`
                limits.append(int((_GROUPS / controller / group / file).read_text()))
    return limits
