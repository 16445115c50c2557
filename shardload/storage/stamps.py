"""Telling cheaply whether a file is the one that was seen before."""

import os

from shardload.storage.files import File, LocalFile
from shardload.storage.memory import TensorFile


def stamp_of(file: File) -> str:
    """Return a text that is equal only for the same bytes. It follows the present state of local files and tensors."""
    if file.sha256 is not None:
        return file.sha256
    if isinstance(file, TensorFile):
        return file.stamp()
    if not isinstance(file, LocalFile):
        return f"{file.path} {file.version}"
    try:
        status = os.stat(file.path)
    except OSError:
        return f"{file.path} {file.version} gone"
    # Unlike the time of modification, the time of change cannot be set back, as `cp -p` and `tar` do.
    return f"{file.version} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
