"""A command line as a run folder records it."""

import re
import shlex

# These tie a command to the folder that its run now fills.
_IN_PLACE = re.compile(r"""\+*(hydra\.(run\.dir|sweep\.\w+)=.*|resume=["']?auto["']?)""", re.S)


def repeatable(command: str) -> str:
    """Give the command that makes the same run again, in a new folder."""
    return shlex.join(word for word in shlex.split(command) if not _IN_PLACE.fullmatch(word))
