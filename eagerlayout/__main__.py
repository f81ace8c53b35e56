"""The command line: `python -m eagerlayout run | doctor | build | cache [show | clear]`."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Sequence

from eagerlayout import native
from eagerlayout.config import cache
from eagerlayout.tools import doctor, run


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m eagerlayout",
        description="Run a program with eagerlayout, or look after an installation.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    runner = commands.add_parser(
        "run",
        help="run an unedited program with eagerlayout on, and end with a summary",
        usage="%(prog)s [--explain] (script.py | -m module) [argument ...]",
    )
    runner.add_argument("--explain", action="store_true", help="end with explain()'s report too")
    runner.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    runner.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    commands.add_parser("doctor", help="check this machine and name a remedy for each problem")
    build = commands.add_parser("build", help="build the C++ extension now and print its path")
    build.add_argument(
        "-v", "--verbose", action="store_true", help="show the compiler's command and warnings"
    )
    caches = commands.add_parser("cache", help="show or clear the compiled code kept on disk")
    caches.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    caches.add_argument("--force", action="store_true", help="clear a folder that holds other things too")
    options = parser.parse_args(arguments)

    if options.command == "run":
        if not options.program:
            runner.error("name a script, or a module after -m")
        program, *rest = options.program
        if not options.is_module and not os.path.exists(program):
            runner.error(f"there is no file {program!r}")
        run.run(program, rest, is_module=options.is_module, explains=options.explain)
        return 0
    if options.command == "doctor":
        return 0 if doctor.report() else 1
    if options.command == "build":
        return _build(options.verbose)
    return _clear_cache(options.force) if options.action == "clear" else _show_cache()


def _build(verbose: bool) -> int:
    try:
        # With the import, an image's build fails now, and not its containers later.
        library = native.import_extension(verbose=verbose)
    except native.build.BuildError as error:
        print(f"eagerlayout: {error}", file=sys.stderr)
        return 1
    print(library)
    return 0


def _show_cache() -> int:
    folders = cache.all_existing()
    for folder in folders:
        print(f"{cache.size(folder) / 1e6:8.1f} MB  {folder}")
    if not folders:
        print(f"Nothing is cached in {cache.root()}")
    return 0


def _clear_cache(force: bool) -> int:
    folders = cache.all_existing()
    # EAGERLAYOUT_CACHE_DIR may name a project, whose own kernels/ or native/ is no cache.
    if not force and any(entry.name not in cache.KINDS for f in folders for entry in f.parent.iterdir()):
        print(
            f"eagerlayout: {cache.root()} holds other things too, so nothing was removed. "
            f"With --force this removes {', '.join(map(str, folders))}",
            file=sys.stderr,
        )
        return 1
    status = 0
    for folder in folders:
        try:
            shutil.rmtree(folder)
            print(f"Removed {folder}")
        except OSError as error:
            print(f"eagerlayout: cannot remove {folder}: {error}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
