"""Operations on `/`-separated state paths, such as `head/adam/mu/Dense_0/kernel`.

In that path `head` is the scope, `head/adam` the state entry, `adam` its key, `mu` the moment and `Dense_0/kernel` the
leaf path. The root scope, and the leaf path of a bare array, are empty.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from jaxopt_lite.base.tree import list_path_suffixes


def join_path(*segments: str) -> str:
    return "/".join(filter(None, segments))


def get_parent_path(path: str) -> str:
    return path.rpartition("/")[0]


def get_first_segment(path: str) -> str:
    return path.partition("/")[0]


def get_last_segment(path: str) -> str:
    return path.rpartition("/")[2]


def remove_path_suffix(path: str, suffix: str) -> str:
    return path.removesuffix(suffix).rstrip("/")


def get_subtree[T](values: Mapping[str, T], prefix: str) -> dict[str, T]:
    """Return the `values` below `prefix`, by relative path."""
    return {path.removeprefix(f"{prefix}/"): value for path, value in values.items() if path.startswith(f"{prefix}/")}


def list_ancestors(path: str) -> list[str]:
    """Return `["a/b", "a", ""]` for `a/b/c`."""
    ancestors = []
    while path:
        path = get_parent_path(path)
        ancestors.append(path)
    return ancestors


class SuffixIndex:
    """A snapshot of `paths` that is searchable by trailing segments."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths_by_suffix = defaultdict[str, list[str]](list)
        for path in paths:
            for suffix in list_path_suffixes(path):
                self._paths_by_suffix[suffix].append(path)

    def find_paths(self, suffix: str) -> list[str]:
        return self._paths_by_suffix.get(suffix, [])

    def find_entries(self, key: str, relative_path: str) -> list[str]:
        """Return the path of each state entry, in any scope, that is named `key` and contains `relative_path`."""
        return [remove_path_suffix(path, relative_path) for path in self.find_paths(join_path(key, relative_path))]
