"""Giving saved tensors the names that they have now."""

from collections.abc import Iterable, Mapping

from planner.spec.errors import suggest


def apply_renames(saved: Iterable[str], rules: Mapping[str, str] | None) -> dict[str, str]:
    """Return the saved name behind each present one.

    Args:
        rules: From a whole name, or from a prefix of whole dotted parts, to what replaces it. The
            empty prefix starts every name. A rule for a whole name comes before any prefix.
    """
    rules = {} if rules is None else rules
    if not isinstance(rules, Mapping) or not all(
        isinstance(s, str) for r in rules.items() for s in r
    ):
        raise TypeError(f"rename must be a dict from saved names to present ones, got {rules!r}")
    names, sources, used = list(saved), dict[str, str](), set[str]()
    for name in names:
        matches = {name: rules[name]} if name in rules else _by_prefix(name, rules)
        if len(set(matches.values())) > 1:
            options = " but ".join(f"{old!r} makes it {new!r}" for old, new in matches.items())
            raise ValueError(
                f"renaming {name!r} is ambiguous: {options}; use prefixes that do not overlap, or "
                f"rename it by its whole name"
            )
        used.update(matches)
        new = next(iter(matches.values()), name)
        if sources.setdefault(new, name) != name:
            raise ValueError(
                f"renaming is ambiguous: both {sources[new]!r} and {name!r} would become {new!r}; "
                f"rename one of them to something else"
            )
    if unused := [old for old in rules if old not in used]:
        raise ValueError(
            f"rename has a rule for {unused[0]!r}, but no saved name is or starts with that; "
            f"{suggest(unused[0], names)}"
        )
    return sources


def _by_prefix(name: str, rules: Mapping[str, str]) -> dict[str, str]:
    return {
        old: _dotted(new) + name.removeprefix(_dotted(old))
        for old, new in rules.items()
        if name.startswith(_dotted(old))
    }


def _dotted(prefix: str) -> str:
    return f"{prefix.removesuffix('.')}." if prefix else ""
