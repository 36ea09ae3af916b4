"""Durations written as text, such as "500ms" or "1h 30m"."""

import re

SECOND = 10**9

# Nanoseconds and spellings, largest first. The first spelling is the one that is written.
_UNITS = (
    (31_557_600 * SECOND, ("year", "years", "y")),
    (2_630_016 * SECOND, ("month", "months", "M")),
    (86_400 * SECOND, ("day", "days", "d")),
    (3_600 * SECOND, ("h", "hours", "hour", "hrs", "hr")),
    (60 * SECOND, ("m", "minutes", "minute", "mins", "min")),
    (SECOND, ("s", "seconds", "second", "secs", "sec")),
    (10**6, ("ms", "millis", "msec")),
    (10**3, ("us", "usec", "\N{MICRO SIGN}s")),
    (1, ("ns", "nanos", "nsec")),
)
_NANOSECONDS = {name: length for length, names in _UNITS for name in names}
_NANOSECONDS |= dict.fromkeys(("w", "week", "weeks"), 7 * _NANOSECONDS["day"])
_TERM = r"\s*([0-9]+)(?:\.([0-9]+))?\s*([^\W\d]+)\s*"


def parse(text: str) -> int:
    """Returns nanoseconds, or raises ValueError."""
    if text.strip() == "0":
        return 0
    terms = re.findall(_TERM, text)
    if not terms or re.sub(_TERM, "", text) or any(term[2] not in _NANOSECONDS for term in terms):
        raise ValueError(f"{text!r} is not a duration such as '500ms' or '1h 30m'")
    return sum(
        int(whole + fraction) * _NANOSECONDS[unit] // int(10 ** len(fraction))
        for whole, fraction, unit in terms
    )


def write(nanoseconds: int) -> str:
    terms = []
    for length, (name, *_) in _UNITS:
        count, nanoseconds = divmod(nanoseconds, length)
        if count:
            plural = "s" if count > 1 and length >= _NANOSECONDS["day"] else ""
            terms.append(f"{count}{name}{plural}")
    return " ".join(terms) or "0s"
