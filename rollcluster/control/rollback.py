"""Which hosts a rollback of all hosts moves. No I/O.

Each host can only return to its own previous release. One that a deploy never reached would then
go a release too far. So the fleet's latest change says which code is wanted, and those that have
it stay.
"""

from collections.abc import Mapping

from rollcluster.control.model import HostHealth


def staying(hosts: Mapping[str, HostHealth], to: str | None = None) -> set[str]:
    if to:
        return {name for name, host in hosts.items() if host.release and host.release.is_named(to)}
    changed = [(host.last_change, host) for host in hosts.values() if host.last_change]
    if not changed:
        return set()
    change, latest = max(changed, key=lambda each: each[0].time)
    if change.previous_code == latest.code:  # it was one of settings, which differ between hosts
        return {
            name
            for name, host in hosts.items()
            if not (host.last_change and host.last_change.previous_code == host.code)
        }
    is_left_over = any(host.code == change.previous_code for host in hosts.values())
    wanted = latest.code if change.was_rollback and is_left_over else change.previous_code
    return {name for name, host in hosts.items() if host.code == wanted}
