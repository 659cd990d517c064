"""Settings of the whole process, which a library must leave alone and a command may choose."""

import os

from mart.runtime.memory import keep_freed_memory


def tune_process() -> None:
    """Call before torch is imported."""
    # Intel's matrix library otherwise rounds differently on different numbers of threads.
    os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")
    keep_freed_memory(True)  # the feature maps, for the next step
