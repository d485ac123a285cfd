"""No message and no stored format changes without a new version."""

import json
from pathlib import Path

import msgspec
import pytest

from rollcluster.wire import messages
from tests.formats import FORMATS, breaks, describe, values_of

RECORDS = {
    file.stem: json.loads(file.read_text())
    for file in Path(__file__).with_name("formats").glob("*.json")
}


def faults(name):
    each, now = FORMATS[name], describe()[name]
    records = {
        release: record[name]["shape"]
        for release, record in RECORDS.items()
        if record.get(name, {}).get("version") == now["version"]
    }
    found = [
        f"since {release}, {line}"
        for release, shape in records.items()
        for line in breaks(shape, now["shape"], each.may_grow)
    ]
    return found if records else [f"version {now['version']} has no record"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_version_means_one_shape(name):
    assert all(map(values_of, FORMATS[name].parts)), "a part has moved; correct FORMATS"
    advice = (
        f"raise {FORMATS[name].version}, unless that has been done since the last release, "
        "and run `python -m tests.formats NEXT_RELEASE`"
    )
    assert not (found := faults(name)), "\n".join([advice, *found])


def test_a_changed_message_is_noticed(monkeypatch):
    changed = msgspec.defstruct(
        "Withdrawn", [("why", str, "")], bases=(messages.Message,), module=messages.__name__
    )
    monkeypatch.setattr(messages, "Withdrawn", changed)
    assert any("Withdrawn.why" in line for line in faults("messages between processes"))
