"""Turns WORKLOAD arguments into workloads."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.workload import Workload
from tilewright.tasks.suite.entry import Entry, merged
from tilewright.tasks.suite.models import ModelWord, is_model
from tilewright.tasks.suite.objects import anchored
from tilewright.tasks.suite.words import is_suite, names_operator, workload_of


def resolve_entries(words: Iterable[str]) -> list[Entry]:
    """What the arguments stand for, in order. The same kernel named twice counts once."""
    return merged(entry for word in rejoined(words) for entry in _entries_of(word))


def resolve_workloads(words: Iterable[str]) -> list[Workload]:
    """The distinct workloads among the arguments, whatever threads and devices a suite gives them."""
    return [entry.workload for entry in merged(Entry(entry.workload) for entry in resolve_entries(words))]


def resolve_entry(word: str) -> Entry:
    entries = resolve_entries([word])
    if len(entries) > 1:
        example = "matmul:m=64,n=64,k=64" if is_model(word) else entries[0].workload.name  # a layer's name is no spec
        raise InputError(f"{word} holds {len(entries)} workloads: name one, such as {example}")
    return entries[0]


def suite_settings(words: Iterable[str]) -> dict[str, Any]:
    """The store and tuning settings that TOML suites among the arguments give. The first suite to give one wins."""
    settings: dict[str, Any] = {}
    for word in words:
        if word.lower().endswith(".toml"):
            from tilewright.tasks.suite.suite import read_settings

            settings = read_settings(word).for_tuning() | settings
    return settings


def rejoined(words: Iterable[str]) -> list[str]:
    """Mends specs that the shell split at their spaces, as in `matmul: m=8, n=8, k=8`."""
    whole: list[str] = []
    for word in words:
        is_piece = re.fullmatch(r":?[\w\s=,;.+-]*", word) and not (
            is_suite(word) or is_model(word) or names_operator(word)
        )
        if whole and is_piece and names_operator(whole[-1]) and not is_model(whole[-1]):
            whole[-1] += f" {word}"
        else:
            whole.append(word)
    return whole


def absolute(word: str) -> str:
    """The same argument for a process in another directory."""
    if is_model(word):
        return str(ModelWord.of(word))
    return str(Path(word).expanduser().absolute()) if is_suite(word) else anchored(word)


def _entries_of(word: str) -> Sequence[Entry]:
    if is_model(word):
        return list(ModelWord.of(word).entries())
    if not is_suite(word):
        return [Entry(workload_of(word))]
    from tilewright.tasks.suite.suite import read_suite  # a plain spec needs none of the file readers' libraries

    return read_suite(word).entries
