"""rollcluster as it was released, from the project's own history."""

import io
import subprocess
import tarfile

import pytest

from tests.support.site import ROOT

COMMITS = {"0.2.0": "853ed39"}


def extract(version, directory, *paths):
    archive = subprocess.run(
        ["git", "archive", COMMITS[version], *paths], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this copy lacks the commit of {version}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(directory, filter="data")


def unpack(version, directory):
    """With that directory on PYTHONPATH, it is the rollcluster that is installed."""
    extract(version, directory, "rollcluster")
    metadata = directory / f"rollcluster-{version}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Name: rollcluster\nVersion: {version}\n")
