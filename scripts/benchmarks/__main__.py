import argparse
import resource
from importlib import import_module

from scripts.benchmarks.sheet import Sheet
from scripts.pages import DOCS, with_section

SECTIONS = [
    "reloads", "apps", "throughput", "access_log", "mixed", "clients", "gevent_workers", "http2",
    "cache", "channels", "scale", "restart",
]  # fmt: skip
# The package `apps` holds what the other sections serve.
MODULES = {"apps": "real_apps"}
PAGE = DOCS / "benchmarks.md"

parser = argparse.ArgumentParser(prog="scripts/bench")
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
parser.add_argument("--repeats", type=int, help="in place of each section's own number")
parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
options = parser.parse_args()
for unknown in set(options.sections) - set(SECTIONS):
    parser.error(f"there is no section {unknown!r}")

_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
for name in options.sections or SECTIONS:
    section, sheet = import_module(f"scripts.benchmarks.{MODULES.get(name, name)}"), Sheet()
    for _ in range(options.repeats or section.REPEATS):
        section.measure(sheet)
    section.judge(sheet)
    print(f"\n## {name}\n\n{sheet.targets()}\n{sheet.tables()}", flush=True)
    if options.write:
        PAGE.write_text(with_section(PAGE, name, sheet.tables()))
