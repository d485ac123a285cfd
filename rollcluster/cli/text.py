"""Reads arguments, and formats figures and tables for a terminal."""

import json

from rollcluster.errors import ConfigError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def parse_json(text: str | bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"""not JSON ({error}); text needs quotes, as in '"text"'""") from None


def services_table(services: "dict[str, Any]") -> str:
    def indices(described: "dict[str, Any]") -> str:
        return " ".join(f"{k}={i['value']:g}{'!' * i['enforced']}" for k, i in described.items())

    return table(
        [
            {"service": name}
            | {column: service[column] for column in ("state", "workers", "queued")}
            | {column: indices(service[column]) for column in ("performance", "resources")}
            for name, service in services.items()
        ]
    )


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
