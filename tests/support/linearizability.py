"""Checks whether one key's concurrent history could have happened one operation at a time."""

import math
from typing import NamedTuple


class Operation(NamedTuple):
    began: float
    ended: float  # infinite if its process died, so that it may or may not have happened
    verb: str
    argument: object
    result: object
    failed: bool = False  # so it happened before `ended`, or not at all


def _apply(operation, value):
    """The new value, and the result that the operation must have given."""
    match operation.verb:
        case "get":
            return value, value
        case "save":
            return operation.argument, operation.argument
        case "delete":
            return None, None
        case "pop":
            return None, value
        case "touch":
            return value, value is not None
        case "add":
            return (operation.argument, True) if value is None else (value, False)
        case "incr" | "update":
            return (value or 0) + 1, (value or 0) + 1


def is_linearizable(history, may_evict=False):
    """Walks through time, keeping every (value, operations done early) that is still possible."""
    events = [(op.began, False, index) for index, op in enumerate(history)]
    events += [(op.ended, True, index) for index, op in enumerate(history) if op.ended < math.inf]
    running, possible = set(), {(None, frozenset())}
    for _, is_end, index in sorted(events):
        if not is_end:
            running.add(index)
            continue
        frontier, seen, possible = list(possible), set(possible), set()
        while frontier:
            value, done = frontier.pop()
            if index in done:
                possible.add((value, done - {index}))
                continue
            if history[index].failed:
                possible.add((value, done))
            if may_evict and (None, done) not in seen:
                seen.add((None, done))
                frontier.append((None, done))
            for other in running - done:
                new, result = _apply(history[other], value)
                is_in_doubt = history[other].failed or history[other].ended == math.inf
                fits = is_in_doubt or result == history[other].result
                if fits and (state := (new, done | {other})) not in seen:
                    seen.add(state)
                    frontier.append(state)
        running.remove(index)
        if not possible:
            return False
    return True
