"""Collects samples, and sets their medians against the targets."""

import operator
import statistics
import sys
from collections import defaultdict

OURS = "rollcluster"
_COMPARISONS = {"≥": operator.ge, "≤": operator.le}


def figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


class Sheet:
    def __init__(self):
        self._tables = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
        self._targets = []

    def add(self, table, row, column, value):
        self._tables[table][row][column].append(value)
        print(f"  {table} / {row} / {column}: {figure(value)}", file=sys.stderr, flush=True)

    def rows(self, table):
        return list(self._tables[table])

    def row(self, table, row):
        return {c: statistics.median(samples) for c, samples in self._tables[table][row].items()}

    def column(self, table, column):
        rows = {row: self.row(table, row) for row in self._tables[table]}
        return {row: values[column] for row, values in rows.items() if column in values}

    def total(self, table, row, column):
        return sum(self._tables[table][row][column])

    def target(self, name, measured, comparison, bound):
        verdict = "met" if _COMPARISONS[comparison](measured, bound) else "**missed**"
        self._targets.append([name, figure(measured), f"{comparison} {figure(bound)}", verdict])

    def targets(self):
        return _table(["Target", "Measured", "Bound", "Result"], self._targets)

    def tables(self):
        tables = []
        for title, rows in self._tables.items():
            columns = list(dict.fromkeys(column for row in rows.values() for column in row))
            body = [[name, *(_cell(row.get(c)) for c in columns)] for name, row in rows.items()]
            tables.append(_table([title, *columns], body))
        return "\n".join(tables)


def peers(values):
    """Names in brackets are points of reference."""
    return [value for name, value in values.items() if not name.startswith((OURS, "("))]


def _cell(samples):
    if not samples:
        return ""
    median, spread = statistics.median(samples), (max(samples) - min(samples)) / 2
    if not spread:
        return figure(median)
    return f"{figure(median)} ±{spread / median:.0%}" if median else f"0 to {figure(max(samples))}"


def _table(head, body):
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *body])
