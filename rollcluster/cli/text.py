"""Reads arguments, and formats figures and tables for a terminal."""

import json
import time

from rollcluster.cli.client import Json
from rollcluster.errors import ConfigError
from rollcluster.logs.line import printable


def parse_json(text: str | bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"""not JSON ({error}); text needs quotes, as in '"text"'""") from None


def services_table(services: Json) -> str:
    return table(
        [
            {
                "service": name,
                "state": service["state"],
                "workers": f"{service['serving']}/{service['workers']}",
                "queued": service["queued"],
                "performance": _indices(service["performance"]),
                "resources": _indices(service["resources"]),
            }
            for name, service in services.items()
        ]
    )


def _indices(indices: Json) -> str:
    return " ".join(
        f"{name}={index['value']:g}{'!' if index['enforced'] else ''}"
        for name, index in indices.items()
    )


def table(rows: list[Json]) -> str:
    if not rows:
        return ""
    lines = [[name.upper() for name in rows[0]]]
    lines += [[one_line(str(cell)) for cell in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def paragraphs(*parts: str) -> str:
    """Those that are not empty, with a blank line between them."""
    return "\n\n".join(part for part in parts if part)


def one_line(text: str) -> str:
    """So that the app's words cannot pose as a further row."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def indented(text: str) -> str:
    return "\n".join(f"    {line}".rstrip() for line in printable(text).splitlines())


def counted(number: int, one: str, many: str = "") -> str:
    return f"1 {one}" if number == 1 else f"{number} {many or one + 's'}"


def age(seconds: float) -> str:
    for unit, length in ("d", 86400), ("h", 3600), ("m", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.0f}s"


def duration(seconds: float) -> str:
    """Finer than `age`, for requests."""
    if seconds < 0.01:
        return f"{seconds * 1000:.1f}ms"
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    return f"{seconds:.1f}s" if seconds < 120 else age(seconds)


def clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))


def megabytes(size: int) -> str:
    return f"{size / 2**20:.1f} MB"
