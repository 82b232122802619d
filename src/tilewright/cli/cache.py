"""`tilewright cache`: describes or empties the cache of machine code."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("info", "clear"), help="info: its place and size; clear: delete its entries")
    parser.epilog = "TILEWRIGHT_CACHE names its folder; `off` turns it off."


def run(args: argparse.Namespace) -> int:
    from tilewright.storage.cache import LIMIT, VARIABLE, CodeCache
    from tilewright.storage.wording import count

    if (cache := CodeCache.configured()) is None:
        print(f"the cache is off, since {VARIABLE}=off")
        return 0
    if args.action == "clear":
        cache.trim(0)
    entries = cache.entries()
    print(f"{cache.path}: {count(len(entries), 'file')}, {sum(entries.values()) / 2**20:.1f} of {LIMIT >> 20} MiB")
    if args.action == "clear" and entries:
        raise OSError(f"{cache.path} cannot be emptied: check who may write to it")
    return 0
