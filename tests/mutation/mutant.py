"""`Mutant`: one incorrect edit of the package, and the tests that must detect it."""

from typing import NamedTuple


class Mutant(NamedTuple):
    """A replacement of `original` by `mutated` in `path`, which is relative to `pstrat/`.

    Each entry of `test_runs` is a list of pytest arguments, and each of those runs must fail.
    """

    name: str
    path: str
    original: str
    mutated: str
    test_runs: list[list[str]]

    def mutate_source(self, source):
        if (count := source.count(self.original)) != 1:
            raise ValueError(
                f"Mutant {self.name!r}: expected {self.original!r} once in pstrat/{self.path}; "
                f"found it {count} times. Update the mutant's pattern."
            )
        return source.replace(self.original, self.mutated)
