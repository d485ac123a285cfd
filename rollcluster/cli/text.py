"""Formats figures and tables for a terminal."""


def table(rows: "list[dict[str, object]]") -> str:
    if not rows:
        return ""
    lines = [[name.upper() for name in rows[0]], *([*map(str, row.values())] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def age(seconds: float) -> str:
    for unit, length in ("d", 86400), ("h", 3600), ("m", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.0f}s"


def megabytes(size: int) -> str:
    return f"{size / 2**20:.1f} MB"
