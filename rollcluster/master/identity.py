"""Which code a directory holds, and whether it still holds a release's.

The master calls what reads the disk in a thread.
"""

import os
import re
import subprocess
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from rollcluster.control.model import Identity
from rollcluster.settings import FixedSettings, Settings
from rollcluster.wire.template import Launch

_MAX_REVISION = 100
_GIT_TIMEOUT = 5
_COMMIT = re.compile(r"[0-9a-f]{40,64}")


class SourceFile(Struct, frozen=True, array_like=True):
    changed_ns: int
    checksum: int

    def is_at(self, path: str) -> bool:
        """A file that was rewritten with the same text, as by a checkout and back, still is."""
        with suppress(OSError):
            if os.stat(path).st_ctime_ns == self.changed_ns:
                return True
            return zlib.crc32(Path(path).read_bytes()) == self.checksum
        return False


class Fingerprint(Struct, frozen=True):
    """A release's directory, as it was when the release was imported."""

    identity: Identity
    sources: dict[str, SourceFile | None]  # None if it changed during the import

    def checksums(self) -> dict[str, int]:
        """Of its modules, by their paths from its directory."""
        directory = self.identity.directory + os.sep
        files = self.sources.items()
        return {path.removeprefix(directory): file.checksum for path, file in files if file}

    def is_intact(self) -> bool:
        """Whether that directory is still there, at that revision and with those modules."""
        directory = self.identity.directory
        return (
            os.path.isdir(directory)
            and identify(directory) == self.identity
            and all(file and file.is_at(path) for path, file in self.sources.items())
        )


class ReleaseRecord(Struct, frozen=True, kw_only=True):
    """Enough to recognise a release, and to load it again. It outlasts every restart."""

    generation: int
    identity: Identity
    fingerprint: Fingerprint
    launch: Launch  # with its symlinks resolved
    python_path: str | None
    files: dict[str, str | None]  # the text of its settings file and its env file
    settings: int  # a checksum

    def is_same(self, other: "ReleaseRecord") -> bool:
        """Whether it has that code and those settings, be it in another directory."""
        ours, theirs = self.fingerprint.checksums(), other.fingerprint.checksums()
        return (
            (self.identity.revision or self.identity) == (other.identity.revision or other.identity)
            and self.settings == other.settings
            and all(ours[path] == theirs[path] for path in ours.keys() & theirs.keys())
        )

    @property
    def code(self) -> str:
        """The same on each host that runs it."""
        modules = sorted(self.fingerprint.checksums().items())
        return self.identity.revision or f"{zlib.crc32(repr(modules).encode()):08x}"


def settings_checksum(settings: Settings, files: Mapping[str, str | None]) -> int:
    """Of what a rollback can bring back. Defaults are left out, as they vary with rollcluster."""
    usual = Settings()
    names = sorted(set(usual.__struct_fields__) - set(FixedSettings.__struct_fields__))
    chosen = {n: getattr(settings, n) for n in names if getattr(settings, n) != getattr(usual, n)}
    texts = sorted(text for path, text in files.items() if text and not path.endswith(".toml"))
    return zlib.crc32(repr([chosen, texts]).encode())


def identify(directory: str) -> Identity:
    resolved = Path(os.path.realpath(directory))
    revision = _first_line(resolved / "REVISION") or _git_commit(resolved)
    return Identity(str(resolved), as_revision(revision))


def with_edits(identity: Identity, sources: Iterable[str]) -> str | None:
    """Its revision. If that is a commit from which these files differ, with a mark of the edits."""
    directory, revision = identity.directory, identity.revision
    own = [path for path in sources if path.startswith(directory + os.sep)]
    if not (own and revision and revision == _git_commit(Path(directory))):
        return revision
    command = ["git", "--literal-pathspecs", "diff-index", "--patch", "HEAD", "--", *own]
    with suppress(OSError, subprocess.TimeoutExpired):  # a server may have no git command
        done = subprocess.run(command, cwd=directory, capture_output=True, timeout=_GIT_TIMEOUT)
        if done.stdout:
            return f"{revision}+edited.{zlib.crc32(done.stdout):08x}"
    return revision


def as_revision(text: str | None) -> str | None:
    """Cut to what fits in a log line or a label."""
    return "".join(filter(str.isprintable, (text or "").strip()))[:_MAX_REVISION] or None


def read_source(path: str) -> tuple[SourceFile, bytes] | None:
    with suppress(OSError), open(path, "rb") as file:
        text = file.read()
        return SourceFile(os.fstat(file.fileno()).st_ctime_ns, zlib.crc32(text)), text
    return None


def _git_commit(directory: Path) -> str | None:
    """Read as gitrepository-layout(5) describes, since a server may have no git command."""
    places = (parent / ".git" for parent in (directory, *directory.parents))
    git = next((place for place in places if os.path.exists(place)), None)
    if git is None:
        return None
    if link := _first_line(git):  # a worktree or a submodule
        git = git.parent / link.removeprefix("gitdir: ")
    head = _first_line(git / "HEAD")
    if head.startswith("ref: "):
        shared, ref = git / _first_line(git / "commondir"), head.removeprefix("ref: ")
        head = _first_line(shared / ref) or _packed_ref(shared, ref)
    return head if _COMMIT.fullmatch(head) else None


def _packed_ref(git: Path, ref: str) -> str:
    with suppress(OSError), open(git / "packed-refs", errors="replace") as file:
        for line in file:
            commit, _, name = line.strip().partition(" ")
            if name == ref:
                return commit
    return ""


def _first_line(path: Path) -> str:
    if os.path.isfile(path):
        with suppress(OSError), open(path, errors="replace") as file:
            return file.readline(4096).strip()
    return ""
