"""The old name of `moving`, until its importers have followed."""

from rollcluster.master.processes.moving import ConnectionMover, HeldConnection

__all__ = ["ConnectionMover", "HeldConnection"]
