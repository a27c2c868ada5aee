"""Reading and writing sizes and speeds."""

import re

from isoshard.cli.errors import InputError

_PREFIXES = "KMGTP"


def parse_size(text: str, option: str = "--memory") -> int:
    return int(_parse(text, r"[Bb]?", option, "a size with its unit, such as 80GB or 24GiB"))


def parse_speed(text: str, option: str) -> float:
    """Bytes a second. Networks are sold in bits, so the case of the B counts."""
    number = _parse(text, r"[Bb](?:/s|ps)?", option, "a speed such as 50GB/s, or 400Gb/s in bits")
    return number / 8 if "b" in text else number


def parse_flops(text: str, option: str) -> float:
    return _parse(text, r"(?i:FLOP/?S?)?", option, "a rate such as 400TFLOP/s or 400T")


def format_size(nbytes: float) -> str:
    power = min((len(str(int(nbytes))) - 1) // 3, len(_PREFIXES))
    return f"{nbytes / 1000**power:,.1f} {_PREFIXES[power - 1]}B" if power else f"{nbytes:.0f} B"


def format_seconds(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def _parse(text: str, unit: str, option: str, wanted: str) -> float:
    found = re.fullmatch(rf"(\d{{1,9}}(?:\.\d+)?) *(?i:([{_PREFIXES}])(I?)){unit}", text.strip())
    if not found or not float(found[1]):
        raise InputError(f"{option} takes {wanted}, not {text!r}.")
    number, prefix, binary = found.groups()
    return float(number) * (1024 if binary else 1000) ** (_PREFIXES.index(prefix.upper()) + 1)
