"""The plugins for vLLM and SGLang. This file stays light, since engines import it for every user."""

from pkgutil import resolve_name


def exists(name: str) -> bool:
    """Return whether the installed engine has something under this dotted name."""
    try:
        resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
