"""What a `load()` is asked for, and what it reports."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from aiops import checks
from aiops.errors import InvalidArgument, UnknownName

_SEPARATORS = "./"


@dataclass(frozen=True)
class LoadResult:
    """What `load()` has taken and left. A model's weights go by their keys in `state_dict()`."""

    step: int
    loaded: list[str] = field(default_factory=list)  # By the job's names.
    fresh: list[str] = field(default_factory=list)  # Those of them whose optimizer starts anew.
    skipped: dict[str, str] = field(default_factory=dict)  # The checkpoint's names, and why.
    missing: list[str] = field(default_factory=list)  # The job's names that stay as they are.


class LoadOptions:
    """The arguments of `load()`. An entry of `only` or `rename` that is no name of the checkpoint
    stands for all the names that go on from it with a dot or a slash."""

    def __init__(
        self, only: Sequence[str] | None, rename: Mapping[str, str] | None, strict: bool
    ) -> None:
        self.only = None if only is None else checks.names("only= of load()", only)
        pairs = {} if rename is None else checks.mapping("rename= of load()", "names", rename)
        self.rename = {
            checks.name("a name in rename=", old): checks.name("a name in rename=", new)
            for old, new in pairs.items()
        }
        self.strict = checks.flag("strict", strict)
        if self.only == []:
            raise InvalidArgument("only= of load() names nothing; pass None to load all")

    @property
    def is_warm_start(self) -> bool:
        return self.only is not None or bool(self.rename) or not self.strict

    def choose(self, names: Collection[str], folder: str) -> dict[str, str]:
        """Returns those of a checkpoint's names that are wanted, each with its name in the job."""
        known = set(names)
        begun: dict[str, list[str]] = {}
        for name in names if self.only or self.rename else ():
            for at in [at for at, each in enumerate(name) if each in _SEPARATORS]:
                begun.setdefault(name[:at], []).append(name)
                begun.setdefault(name[: at + 1], []).append(name)

        def meant(entry: str, argument: str) -> list[str]:
            if entry not in known and entry not in begun:
                raise UnknownName(
                    f"{argument}= names {entry!r}, and {folder} has nothing of that name; it has "
                    f"{checks.some(names)}"
                )
            return [entry] if entry in known else begun[entry]

        renamed = {
            name: self.rename[old] + name.removeprefix(old)
            for old in sorted(self.rename, key=len)  # The longest counts.
            for name in meant(old, "rename")
        }
        wanted = known if self.only is None else {n for e in self.only for n in meant(e, "only")}
        return {name: renamed.get(name, name) for name in names if name in wanted}
