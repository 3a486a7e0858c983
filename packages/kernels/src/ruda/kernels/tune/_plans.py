"""The operators' caches of plans, which hold on to what a tuner once answered."""

from typing import Protocol, TypeVar


class _Cache(Protocol):
    def cache_clear(self) -> None: ...


C = TypeVar("C", bound=_Cache)

_caches: list[_Cache] = []


def cleared_by_tuning(cache: C) -> C:
    """Empty a `functools.lru_cache` whenever tuning changes an answer. Put this decorator above that one."""
    _caches.append(cache)
    return cache


def clear_plans() -> None:
    for cache in _caches:
        cache.cache_clear()
