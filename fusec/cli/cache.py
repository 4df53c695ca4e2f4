"""`fusec cache`. It touches only fusec's own files, as the folder may be one that holds others."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from fusec.driver.counts import COUNTS
from fusec.driver.notes import load_note, note_files, note_names
from fusec.driver.records import record_files
from fusec.runtime.tiers.filling import fill
from fusec.support.caches import DISK_LIMIT, disk_entries, disk_folder, require_writable_folder
from fusec.support.wording import counted, in_bytes


def add_cache(parser: ArgumentParser) -> None:
    actions = {"show": _show, "fill": _fill, "clear": _clear}
    parser.add_argument("action", nargs="?", choices=list(actions), default="show", help="default: show")
    parser.add_argument("--tuning-records", action="store_true", help="with clear: remove the tuning records too")
    parser.epilog = """fill compiles what earlier runs have met and left undone. It needs no GPU.
Kernels, plans and those notes are made again as needed. Tuning records are not, so clear keeps them.
FUSEC_CACHE_DIR moves the folder."""
    parser.set_defaults(run=lambda arguments: actions[arguments.action](arguments))


def _show(arguments: Namespace) -> int:
    print(f"folder:             {disk_folder()}")
    print(f"kernels and plans:  {_amount(disk_entries())}, of at most {in_bytes(DISK_LIMIT)}")
    print(f"notes for fill:     {_amount(note_files())}")
    print(f"tuning records:     {_amount(record_files())}")
    return 0


def _fill(arguments: Namespace) -> int:
    from tqdm import tqdm  # slow to import

    names, compiled = [name for name in note_names() if load_note(name)], COUNTS.compiled
    if names:
        require_writable_folder()
    with tqdm(total=len(names), unit="note", disable=not names) as bar:
        fillings = fill(names, lambda left: bar.update(len(names) - left - bar.n))
        bar.update(len(names) - bar.n)
    failed = [each for each in fillings if each.fault]
    print(f"Compiled {counted(COUNTS.compiled - compiled, 'kernel')} for {counted(len(names) - len(failed), 'note')}")
    for cause in dict.fromkeys(each.fault.strip() for each in failed):
        print(f"fusec cache: error: {cause}", file=sys.stderr)
    return 1 if failed else 0


def _clear(arguments: Namespace) -> int:
    print(f"Removed the kernels and plans in {disk_folder()}: {_removed(disk_entries())}")
    if notes := note_files():
        print(f"Removed the notes for fill: {_removed(notes)}")
    if arguments.tuning_records:
        print(f"Removed the tuning records: {_removed(record_files())}")
    elif records := record_files():
        print(f"Kept {counted(len(records), 'tuning record')}; --tuning-records removes them too")
    return 0


def _removed(paths: list[Path]) -> str:
    amount = _amount(paths)
    for path in paths:
        path.unlink(missing_ok=True)
    return amount


def _amount(paths: list[Path]) -> str:
    size = 0
    for path in paths:
        with suppress(FileNotFoundError):  # another process trimmed it
            size += path.stat().st_size
    return f"{counted(len(paths), 'file')}, {in_bytes(size)}"
