"""Tell a user's mistake from a fault of ours, and put it in one short message."""

import errno
import re
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from mart.errors import UserError
from mart.storage.files import NO_ROOM

_UNWRITABLE = {errno.EACCES, errno.EPERM, errno.EROFS}
_UNWRITABLE |= {errno.ENOTDIR, errno.EEXIST, errno.EISDIR}  # something else is in the way


def user_message(error: BaseException) -> str | None:
    """Give the one message for a user's mistake, or None for an error that needs its traceback."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, UserError):
        cause = cause.__cause__
    if cause is not None:
        # A loader's worker wraps the message in its traceback.
        return re.split(r"^mart\.[\w.]+Error: ", str(cause), flags=re.M)[-1].strip()
    if isinstance(error, OverrideParseException):
        key, _, value = error.override.partition("=")
        quoted = shlex.quote(f'{key}="{value}"') if value else f"{key}=VALUE"
        return f"{error.override} can't be parsed. Values with odd characters need quotes: {quoted}"
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        choices = f" Choose from: {', '.join(error.options)}." if error.options else ""
        return f"{group or 'config'}={name} is unknown.{choices}"
    if isinstance(error, HydraException | OmegaConfBaseException | YAMLError):
        return _config_message(error)
    if _is_no_room(error.__cause__) and not isinstance(error, OSError):
        return user_message(error.__cause__ or error)  # TensorBoard's logger blames the value
    if isinstance(error, OSError) and error.errno in (*_UNWRITABLE, *NO_ROOM):
        fix = "Choose another paths.log_dir."
        if error.errno in NO_ROOM:
            fix = "What was saved before is whole. Make room, and go on with resume=<run folder>."
        return f"{error.filename or 'The run folder'} can't be written: {error.strerror}. {fix}"
    return None


def _is_no_room(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in NO_ROOM


@contextmanager
def one_word_on_a_full_disk() -> Iterator[None]:
    """Keep other threads silent about a full disk, so that the user gets one message.

    TensorBoard's thread would print a traceback, and then hand the same error to the run.
    """
    usual = threading.excepthook
    threading.excepthook = lambda failed: None if _is_no_room(failed.exc_value) else usual(failed)
    try:
        yield
    finally:
        threading.excepthook = usual


def _config_message(error: Exception) -> str:
    text = str(error) or str(error.__cause__)
    unknown = re.match(r"Could not override '(.+?)'", text)
    if unknown and unknown[1].startswith("harden."):
        return (
            f"{unknown[1]} is no setting of this run. experiment=harden has harden.eps, and with "
            "harden.threat=patch it has harden.classes and harden.size instead."
        )
    if unknown:
        return (
            f"{unknown[1]} is no setting of this run; --cfg job lists them. An attack's settings "
            "need that attack chosen, and a new key needs a + in front."
        )
    lines = [line.strip() for line in text.splitlines() if not line.strip().startswith("object_")]
    return " ".join(line for line in lines[:4] if line)
