"""What each flag takes. These functions turn its text into a value or refuse it, and import nothing slow."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import chain

from shardload.choices import DTYPE_SPELLINGS
from shardload.errors import LayoutError, masked_source
from shardload.exporting.preset_names import NAMES, preset_name, suggestion
from shardload.sharding.layout import STYLES

_MOST_RANKS = 16384
_USUAL_DEVICES = ("cpu", "cuda")
_DEVICES_MEANT = {"gpu": "cuda", "rocm": "cuda", "cup": "cpu"}


def nearest(given: str, names: Iterable[str], meant: Mapping[str, str] | None = None, cutoff: float = 0.6) -> str:
    """Return the name that was probably meant, or "". `meant` has the names that no misspelling explains."""
    given, names = given.lower(), list(names)
    if meant and meant.get(given) in names:
        return meant[given]
    return "".join(get_close_matches(given, names, 1, cutoff))


def wrong_name(what: str, given: str, names: Iterable[str], guess: str) -> LayoutError:
    question = f" Did you mean {guess}?" if guess else ""
    return LayoutError(f"{what} must be one of {', '.join(names)}, not {masked_source(given)!r}.{question}")


def one_of(what: str, names: Sequence[str]) -> Callable[[str], str]:
    def checked(text: str) -> str:
        if text not in names:
            raise wrong_name(what, text, names, nearest(text, names))
        return text

    return checked


def preset(text: str) -> str:
    if preset_name(text) is None:
        raise LayoutError(
            f"--format must be one of {NAMES}, not {masked_source(text)!r}.{suggestion(text)} For a checkpoint, use "
            "--like."
        )
    return text


def dtype(text: str) -> str:
    spelling = text.lower().removeprefix("torch.")
    spellings = list(chain.from_iterable(DTYPE_SPELLINGS.values()))
    if spelling not in spellings:
        raise wrong_name("--dtype", text, DTYPE_SPELLINGS, nearest(spelling, spellings, cutoff=0.75))
    return spelling


def device(text: str) -> str:
    """Plugins add types of devices to torch, so only a slip in one of the usual ones can be told without it."""
    kind, colon, index = text.partition(":")
    if kind not in _USUAL_DEVICES and (guess := nearest(kind, _USUAL_DEVICES, _DEVICES_MEANT, cutoff=0.75)):
        raise LayoutError(f"--device {text!r} is no device. Did you mean {guess}{colon}{index}?")
    return text


def rule(text: str) -> tuple[str, str]:
    pattern, equals, style = text.rpartition("=")
    if not equals:
        raise ArgumentTypeError("must be GLOB=STYLE, such as '*.q_proj=colwise'")
    return pattern, one_of("The style in --rule", STYLES)(style)


def key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError("must be KEY=VALUE")
    return key, value


def count(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"must be a whole number of at least {least}, not {text!r}")
    return int(text)


def positive(text: str) -> int:
    return count(text, 1)


def counts(text: str) -> list[int]:
    return [count(number.strip()) for number in text.split(",")]


def rank_count(text: str) -> int:
    if (ranks := positive(text)) > _MOST_RANKS:
        raise ArgumentTypeError(f"must be at most {_MOST_RANKS}. Further ranks can be replicas")
    return ranks


def alignment(text: str) -> int | str:
    return _positive_or("group", text)


def group_size(text: str) -> int | str:
    return -1 if text == "-1" else _positive_or("auto", text)


def _positive_or(word: str, text: str) -> int | str:
    if text == word:
        return word
    with suppress(ArgumentTypeError):
        return positive(text)
    raise ArgumentTypeError(f"must be {word!r} or a whole number of at least 1, not {text!r}")


def byte_size(text: str) -> int:
    if match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])(I?)B?|B)", text.strip().upper()):
        number, prefix, is_binary = match.groups()
        base = 1024 if is_binary else 1000
        power = "KMGT".index(prefix) + 1 if prefix else 0
        if nbytes := int(float(number) * base**power):
            return nbytes
    raise ArgumentTypeError(f"must be a size with its unit, such as 80GB or 1.5TiB, not {text!r}")


def tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(text)) < math.inf:
            return number
    raise ArgumentTypeError(f"must be a number of at least 0, such as 0.05, not {text!r}")
