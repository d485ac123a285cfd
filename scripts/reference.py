"""Writes the docs' tables of settings and options from their definitions."""

from collections import defaultdict

from rollcluster.config.fields import fields
from rollcluster.config.options import RULES, Ignored, Refused
from rollcluster.settings import SECTIONS, Service
from scripts.pages import DOCS, with_section


def pages():
    settings = "\n".join(
        f"### {section}\n\n" + _table(f for f in fields().values() if f.section == section)
        for section in SECTIONS
    )
    services = _table(fields(Service).values())
    return {
        DOCS / "settings.md": with_section(DOCS / "settings.md", "settings", settings),
        DOCS / "tasks.md": with_section(DOCS / "tasks.md", "services", services),
        DOCS / "migrating.md": with_section(DOCS / "migrating.md", "options", _peers_options()),
    }


def _peers_options():
    rows = ["| Option | Here | Why, or what to do |", "| --- | --- | --- |"]
    for kind in Ignored, Refused:
        names = defaultdict(list)
        for name, rule in RULES.items():
            if isinstance(rule, kind):
                names[rule[0]].append(f"`{name}`")
        rows += [
            f"| {', '.join(each)} | {kind.__name__} | {text} |" for text, each in names.items()
        ]
    return "\n".join(rows) + "\n"


def _table(settings):
    rows = ["| Setting | Default | Meaning |", "| --- | --- | --- |"]
    for field in settings:
        names = ", ".join(f"`{name}`" for name in (field.name, *field.aliases))
        mark = " †" if field.fixed else ""
        default = f"`{field.shown_default}`" if field.shown_default else ""
        choices = f" ({field.takes})" if field.takes.startswith("one of") else ""
        rows.append(f"| {names}{mark} | {default} | {field.description}{choices} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
