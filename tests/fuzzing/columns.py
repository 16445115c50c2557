"""The header's parser in C. Whatever it accepts must be what Python's json module and the plain parser read."""

import json

from shardload.storage.files import File
from shardload.storage.header_parser import read_in_c, read_in_python

_PIECES = [
    "experts",
    "experts.",
    ".",
    "0",
    "7",
    "10",
    "007",
    "1234567890",
    "w",
    "é",
    "😀",
    " ",
    '"',
    "\\",
    "\n",
    "x" * 600,
]
_NUMBERS = [0, 1, 2, 10, 4096, 10**17, 10**18, 2**63, -1, 1.0]
_SIGNS = [b"", *(bytes([sign]) for sign in b'{}[],:"\\ \n\x000159.-e\xff\xc3')]
_MUTANTS = 50


def _header(rng):
    entries = {}
    for _ in range(rng.randrange(6)):
        name = "".join(
            rng.choices(_PIECES, [4, 12, 12, 6, 6, 6, 2, 2, 4, 1, 1, 1, 0.2, 0.2, 0.2, 0.2], k=rng.randrange(9))
        )
        numbers = _NUMBERS[: 6 if rng.random() < 0.9 else None]
        shape = rng.choices(numbers, k=rng.choice([0, 1, 1, 2, 2, 2, 3, 17]))
        entry = [("dtype", rng.choice(["U8", "BF16"])), ("shape", shape), ("data_offsets", rng.choices(numbers, k=2))]
        entries[name] = dict(rng.sample(entry, 3))
    if rng.random() < 0.5:
        entries["__metadata__"] = rng.choice([{}, None, {"format": "pt"}, {'a"\\': "\ud800}", "b": "\n"}])
    spacing = rng.choice([{"separators": (",", ":")}, {}, {"indent": "\t"}])
    text = json.dumps(dict(rng.sample(list(entries.items()), len(entries))), ensure_ascii=rng.random() < 0.2, **spacing)
    return text.encode(errors="surrogatepass") + b" " * rng.randrange(3)


def _mutant(rng, text):
    at, other = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
    inserted = rng.choice([rng.choice(_SIGNS), text[other : other + rng.randrange(90)]])
    return text[:at] + inserted + text[at + rng.choice([0, 1, 1, 5, len(text)]) :]


def _tensors(stated):
    for name, (kind, expert, *offsets) in zip(stated.names, stated.rows.tolist(), strict=True):
        yield name, stated.kinds[kind], expert, offsets


def _check(text):
    """Return whether C accepts the header."""
    in_c = read_in_c(text)
    if in_c is None:
        return False
    try:
        in_python = read_in_python(File("", "", 0), text)
    except Exception as error:
        raise AssertionError(f"Only C accepts {text}") from error
    assert list(_tensors(in_c)) == list(_tensors(in_python)), text
    # safetensors' metadata is never used, so it need not be UTF-8.
    expected = json.loads(text.decode(errors="surrogateescape"))
    expected.pop("__metadata__", None)
    found = {}
    for name, kind, expert, offsets in _tensors(in_c):
        assert name == (kind.before if expert < 0 else f"{kind.before}{expert}{kind.after}")
        found[name] = {"dtype": kind.code, "shape": list(kind.shape), "data_offsets": offsets}
    assert found == expected, text
    return True


def case(rng, folder):
    text = _header(rng)
    is_accepted = _check(text)
    for _ in range(_MUTANTS):
        _check(_mutant(rng, text))
    return "right" if is_accepted else "refused"
