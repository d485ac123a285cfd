"""Which options of a store are in force, while releases come and go. No I/O."""

import msgspec
from msgspec.structs import replace

from rollcluster.wire.cache import Options

OUTSIDE = 0  # the generation of a script that has attached
RESTORED = -1  # that of what the cache file or an earlier master knew


class Declarations(msgspec.Struct):
    declared: dict[str, dict[int, Options]] = {}
    # Those that took over and have not ended, in order.
    serving: list[int] = msgspec.field(default_factory=lambda: [RESTORED, OUTSIDE])
    latest: int = OUTSIDE
    new: set[str] = set()  # stores that nobody had used when a candidate declared them

    def declare(self, store: str, generation: int, options: Options, is_used: bool) -> bool:
        """Say whether that is news."""
        if not is_used:
            self.new.add(store)
        declared = self.declared.setdefault(store, {})
        is_news, declared[generation] = declared.get(generation) != options, options
        return is_news

    def releases(self) -> set[int]:
        """The generations of those whose options may count."""
        return {each for declared in self.declared.values() for each in declared if each > OUTSIDE}

    def take_over(self, generation: int) -> None:
        self.latest = generation
        self.serving = [each for each in self.serving if each != generation] + [generation]
        self.new.clear()
        self.end(RESTORED)
        for declared in self.declared.values():
            if generation in declared:
                declared.pop(OUTSIDE, None)

    def end(self, generation: int) -> list[str]:
        """Return the stores that it had declared."""
        if generation in self.serving:
            self.serving.remove(generation)
        return [name for name, each in self.declared.items() if each.pop(generation, None)]

    def in_force(self, store: str) -> Options:
        """A candidate, which has yet to take over, may set up a new store or raise a limit."""
        declared = self.declared.get(store, {})
        ranked = [declared[each] for each in reversed(self.serving) if each in declared]
        candidates = [declared[each] for each in sorted(declared) if each > self.latest]
        if not ranked:
            return candidates[-1] if candidates and store in self.new else Options()
        sizes = [options.max_size for options in (ranked[0], *candidates)]
        largest = None if None in sizes else max(size or 0 for size in sizes)
        return replace(ranked[0], max_size=largest)
