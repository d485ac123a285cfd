"""Redis's patterns of keys, which match bytes: `*`, `?`, `[a-c]`, `[^a]`, and `\\` to escape."""

import re
from collections.abc import Callable

_TOKEN = re.compile(rb"\\(.)|\[(\^?)((?:\\.|[^\]]-.|[^\]])*)\]?|(.)", re.DOTALL)
_IN_SET = re.compile(rb"\\(.)|(.)-(.)|(.)", re.DOTALL)


def escape(text: str) -> str:
    return re.sub(r"[*?[\\]", r"\\\g<0>", text)


def matcher(pattern: str) -> Callable[[str], bool]:
    runs = [b""]  # between the stars
    for escaped, negation, members, plain in _TOKEN.findall(pattern.encode(errors="surrogatepass")):
        if plain == b"*":
            runs.append(b"")
        elif plain == b"?":
            runs[-1] += b"."
        else:
            runs[-1] += re.escape(escaped or plain) or _set(members, bool(negation))
    # Each run but the last takes its first match for good, so no pattern can take long.
    middle = b"".join(b"(?>.*?%b)" % run for run in runs[1:-1])
    whole = re.compile(runs[0] + middle + (b".*" + runs[-1] if runs[1:] else b""), re.DOTALL)
    return lambda key: whole.fullmatch(key.encode()) is not None


def _set(members: bytes, is_negated: bool) -> bytes:
    listed = b"".join(
        b"-".join(map(re.escape, sorted([start, end]))) if start else re.escape(escaped or plain)
        for escaped, start, end, plain in _IN_SET.findall(members)
    )
    if not listed:
        return b"." if is_negated else b"(?!)"
    return b"[%b%b]" % (b"^" * is_negated, listed)
