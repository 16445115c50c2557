"""What the presets are called. This imports nothing slow, so that a command refuses a wrong name at once."""

import re
from difflib import get_close_matches

_FIXED = ("bf16", "fp8_pc_pt", "fp8_dynamic", "fp8_block", "nvfp4", "mxfp4", "mxfp8")
_INTEGERS = tuple(f"w{bits}a16" for bits in range(2, 9))
NAMES = f"{', '.join(_FIXED)}, and w2a16 to w8a16"
# Names from elsewhere, and the nearest preset.
_MEANT = {
    r"(?:u?int|[wq])([2-8])(?:[a_g].*)?": r"w\1a16",
    r"([2-8])_?bits?": r"w\1a16",
    r"gptq|awq|nf4": "w4a16",
    r"(torch\.)?(fp8|float8|e4m3)(_e4m3(fn)?|_static)?": "fp8_dynamic",
    r"fp4": "nvfp4",
    r"(torch\.)?(fp?16|float16|half)": "bf16",
}


def preset_name(given: object) -> str | None:
    """Return the usual spelling of a preset's name, or None if this names no preset."""
    name = _spelling(given) if isinstance(given, str) else ""
    if name in ("bfloat16", "torch.bfloat16"):
        return "bf16"
    return name if name in _FIXED + _INTEGERS else None


def suggestion(given: str) -> str:
    """Return a sentence, after a space, with the preset that was probably meant. It is empty if none is near."""
    name = _spelling(given)
    meant = [match.expand(preset) for pattern, preset in _MEANT.items() if (match := re.fullmatch(pattern, name))]
    meant = meant or get_close_matches(name, _FIXED + _INTEGERS, 1)
    return f" Did you mean {meant[0]}?" if meant else ""


def _spelling(name: str) -> str:
    return name.lower().replace("-", "_")
