"""The adapters' tests again, on the lowest version of each library that they accept."""

import re
import sys
from pathlib import Path

import pytest

from rollcluster.contrib.stores import require
from tests.support.site import ROOT

LOWEST = Path(sys.prefix, "lowest-adapters")  # scripts/test installs them there


def test_an_older_library_is_refused_by_name():
    with pytest.raises(ImportError, match=r"needs limits 99\.1 or later, not \d"):
        require("limits", "99.1")


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_the_adapters_work_on_their_floors(site):
    sources = "".join(file.read_text() for file in (ROOT / "rollcluster/contrib").glob("*.py"))
    floors = dict(re.findall(r'^require\("(.+)", "(.+)"\)', sources, re.MULTILINE))
    assert len(floors) == 5
    for library, version in floors.items():
        (found,) = (
            each.stem.partition("-")[2]
            for each in LOWEST.glob("*.dist-info")
            if each.name.lower().startswith(library.replace("-", "_") + "-")
        )
        assert found in (version, f"{version}.0")
    words = "-m", "pytest", "-q", "tests/contrib", "-k", "not test_lowest"
    result = site.execute(sys.executable, *words, cwd=ROOT, env={"PYTHONPATH": LOWEST}, timeout=500)
    assert result.returncode == 0, result.stdout[-5000:]
