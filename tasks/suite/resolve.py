"""Turns WORKLOAD arguments into workloads."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright.kernels.errors import InputError
from tilewright.tasks.suite.models import ModelWord, is_model
from tilewright.tasks.suite.ranges import jobs_of_word
from tilewright.tasks.suite.words import is_suite, merged, names_operator, without_sizes
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.user_code import anchored


def resolve_jobs(words: Iterable[str], *, required: bool = True, **overrides: Any) -> list[Job]:
    """What the arguments stand for, in order, with these fields replaced. The same kernel named twice counts once."""
    words = rejoined(words)
    jobs = merged(replace(job, **overrides) for word in words for job in _jobs_of(word))
    if required and words and not jobs:
        raise InputError(f"{words[0]} lists no workloads")
    return jobs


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
        stands_alone = is_suite(word) or is_model(word) or names_operator(word)
        is_piece = not stands_alone and re.fullmatch(r":?[\w\s=,;.+-]*", word)
        if whole and is_piece and names_operator(whole[-1]) and not is_model(whole[-1]):
            whole[-1] += f" {word}"
        else:
            whole.append(word)
    return whole


def absolute(word: str) -> str:
    """The same argument for a process in another directory."""
    if is_model(word):
        return str(ModelWord.of(word))
    bare, sizes = without_sizes(word)
    whole = str(Path(os.path.expanduser(word)).absolute()) if is_suite(word) else anchored(bare)
    return f"{whole}:{sizes}" if sizes else whole


def _jobs_of(word: str) -> Sequence[Job]:
    if is_model(word):
        return list(ModelWord.of(word).jobs())
    if not is_suite(word):
        return jobs_of_word(word)
    from tilewright.tasks.suite.suite import read_suite  # a plain spec needs none of the file readers' libraries

    return read_suite(word).jobs
