import json
import sys
from pathlib import Path

from tests.formats import describe
from tests.support.released import COMMITS

if len(sys.argv) != 2 or sys.argv[1] in COMMITS:
    sys.exit("usage: python -m tests.formats VERSION, with the version that is not yet released")
Path(__file__).with_name(f"{sys.argv[1]}.json").write_text(json.dumps(describe(), indent=1) + "\n")
