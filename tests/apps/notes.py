"""Lets an app leave lines for its test to read, in `Site.notes`."""

import os
import time
from pathlib import Path

NOTES = Path(os.environ["NOTES"])


def note(name, text=""):
    with open(NOTES / name, "ab", buffering=0) as file:
        file.write(f"{text}\n".encode())


def noted(name):
    return (NOTES / name).exists()


def wait_for_note(name):
    while not noted(name):
        time.sleep(0.01)


def meet(name, count):
    """Wait until that many callers have come."""
    note(name)
    while len((NOTES / name).read_bytes()) < count:
        time.sleep(0.01)
