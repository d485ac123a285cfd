"""The release that serves, the one that is rolling out, and the one to which a rollback goes."""

import asyncio
import time
from collections.abc import Iterator

from msgspec import Struct

from rollcluster.control.model import LastChange, RollbackStatus
from rollcluster.errors import ConfigError
from rollcluster.master.history import RolloutRecord
from rollcluster.master.identity import ReleaseRecord
from rollcluster.master.processes.failures import ReleaseError
from rollcluster.master.processes.release import Release
from rollcluster.master.processes.templates import Templates
from rollcluster.settings import Settings

_EARLIER_KEPT = 5
_NO_PREVIOUS = "there is no previous release to return to"


class Previous(Struct, frozen=True, kw_only=True):
    """The last release whose code or settings differ from those that serve."""

    record: ReleaseRecord
    replaced: float  # since the epoch
    by_rollback: bool
    kept_until: float  # its template is dismissed then
    earlier: tuple[ReleaseRecord, ...] = ()  # those that served before it, newest first


class Releases:
    def __init__(self, templates: Templates) -> None:
        self.current: Release | None = None
        self.coming: Release | None = None
        self.previous: Previous | None = None
        self.serving: ReleaseRecord | None = None  # `current`, or what served before a restart
        self.kept: Release | None = None  # the previous one, while it has its template
        self.returning_to: ReleaseRecord | None = None  # in the rollback that was last asked for
        self._templates = templates
        self._first_settings = templates.resources.settings

    @property
    def settings(self) -> Settings:
        """Those of the release that serves."""
        return self.current.settings if self.current else self._first_settings

    def __iter__(self) -> Iterator[Release]:
        """Those that may have workers started. The one that serves comes last."""
        return (release for release in (self.coming, self.current) if release)

    def __getitem__(self, generation: int) -> Release:
        return {release.generation: release for release in self}[generation]

    def begin(self, record: RolloutRecord) -> Release:
        """The release that this rollout is to load."""
        generation = record.generation
        if self.coming:
            record.note(f"importing generation {generation} again")
        elif record.kind == "rollback" and (earlier := self.returning_to):
            kept = self._kept_for(earlier)
            self.coming = kept or Release(self._templates, generation, self.current, earlier)
            self.coming.generation = generation
            record.set_release(earlier.identity)
            record.note(f"returning to generation {earlier.generation}")
        else:
            self.coming = Release(self._templates, generation, self.current)
            record.note(f"importing generation {generation}")
        return self.coming

    def take_over(self, *, is_rollback: bool) -> None:
        """The coming release serves now."""
        assert self.coming
        retired, self.current, self.coming = self.current, self.coming, None
        last, self.serving = self.serving, self.current.record()
        self.current.is_first_start = False
        if self.kept is self.current:
            self.kept = None
        if last and not last.is_same(self.serving):
            others = [e for e in self._past() if not (e.is_same(self.serving) or e.is_same(last))]
            self.previous = Previous(
                record=last,
                replaced=time.time(),
                by_rollback=is_rollback,
                kept_until=time.monotonic() + self.settings.keep_previous,
                earlier=tuple(others[:_EARLIER_KEPT]),
            )
            retired, self.kept = self.kept, retired
        if retired:
            retired.dismiss()
        self.tick()

    def refuse(self) -> None:
        """The coming release has failed."""
        refused, self.coming = self.coming, None
        if refused and refused is not self.kept:
            refused.dismiss()

    def tick(self) -> None:
        for release in self:
            release.tick()
        if self.kept and self.kept is not self.coming and not self._usable_kept():
            self.kept.dismiss()
            self.kept = None

    def last_change(self) -> LastChange | None:
        if (previous := self.previous) is None:
            return None
        return LastChange(
            time=previous.replaced,
            was_rollback=previous.by_rollback,
            previous=previous.record.identity,
            previous_code=previous.record.code,
        )

    def find_past(self, name: str | None) -> ReleaseRecord:
        """The newest of that name, or else the previous release. Raises ConfigError."""
        past = self._past()
        for each in past:
            if name is None or each.identity.is_named(name):
                return each
        if not past:
            raise ConfigError(f"cannot roll back: {_NO_PREVIOUS}")
        known = ", ".join(dict.fromkeys(each.identity.name for each in past))
        raise ConfigError(
            f"cannot roll back: no earlier release is named {name!r}; there are {known}"
        )

    async def refusal_of(self, earlier: ReleaseRecord) -> str | None:
        """Why a rollback to it is not possible."""
        is_intact = await asyncio.to_thread(earlier.fingerprint.is_intact)
        if is_intact or self._kept_for(earlier):
            return None
        return (
            f"the files of generation {earlier.generation} in {earlier.identity.directory} "
            "have been changed or removed, and its template is gone; put them back and "
            "reload, and from now on set keep_previous or give each release a directory"
        )

    async def rollback_status(self) -> RollbackStatus:
        if (previous := self.previous) is None:
            return RollbackStatus(refusal=_NO_PREVIOUS)
        kept_until = time.time() + previous.kept_until - time.monotonic()
        named = [each for each in previous.earlier if self.find_past(each.identity.name) is each]
        return RollbackStatus(
            release=previous.record.identity,
            generation=previous.record.generation,
            kept_until=kept_until if self._kept_for(previous.record) else None,
            refusal=await self.refusal_of(previous.record),
            earlier=tuple([each.identity for each in named if not await self.refusal_of(each)]),
        )

    def with_templates(self) -> list[Release]:
        releases = dict.fromkeys([self.kept, *self])
        return [release for release in releases if release and release.template]

    async def confirm_return(self, release: Release) -> None:
        """A rollback must bring the code that it has named, and not what serves already."""
        assert self.returning_to and self.serving  # noqa: PT018
        directory = self.returning_to.identity.directory
        if not await asyncio.to_thread(self.returning_to.fingerprint.is_intact):
            raise ReleaseError(f"the files in {directory} changed during the rollback")
        if release.record().is_same(self.serving):
            raise ReleaseError(f"{directory} now gives the code and settings that serve")

    def _past(self) -> list[ReleaseRecord]:
        return [self.previous.record, *self.previous.earlier] if self.previous else []

    def _kept_for(self, earlier: ReleaseRecord) -> Release | None:
        return self._usable_kept() if self.previous and earlier is self.previous.record else None

    def _usable_kept(self) -> Release | None:
        """A restart may have changed the fixed settings, which a template cannot take up."""
        kept, previous, fixed = self.kept, self.previous, self._first_settings.fixed()
        if kept and previous and kept.template and kept.settings.fixed() == fixed:
            return kept if time.monotonic() < previous.kept_until else None
        return None
