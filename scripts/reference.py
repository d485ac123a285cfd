"""Writes the docs' tables of settings from their definition."""

from rollcluster.config.fields import fields
from rollcluster.settings import MB, Service, Settings
from scripts.pages import DOCS, with_section


def pages():
    return {
        DOCS / "settings.md": with_section(DOCS / "settings.md", "settings", _table(Settings)),
        DOCS / "tasks.md": with_section(DOCS / "tasks.md", "services", _table(Service)),
    }


def _table(definition):
    rows = ["| Setting | Default | Meaning |", "| --- | --- | --- |"]
    for field in fields(definition).values():
        names = ", ".join(f"`{name}`" for name in (field.name, *field.aliases)) + " †" * field.fixed
        choices = f" ({field.takes})" if field.takes.startswith("one of") else ""
        rows.append(f"| {names} | {_shown(field.default)} | {field.description}{choices} |")
    return "\n".join(rows) + "\n"


def _shown(default):
    if isinstance(default, tuple):
        default = ",".join(default)
    elif isinstance(default, int) and default >= MB:
        default = f"{default // MB}MB"
    return "" if default in (None, "") else f"`{str(default).lower()}`"


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
