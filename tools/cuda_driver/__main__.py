"""python -m tools.cuda_driver [--arch sm_90 ...] (script.py | -c code | -m module) [arguments]"""

import os
import subprocess
import sys
import tempfile

from . import DEFAULTS, environment


def main(arguments):
    options = {}
    while len(arguments) > 1 and (name := arguments[0].removeprefix("--")) in DEFAULTS:
        options[name], arguments = type(DEFAULTS[name])(arguments[1]), arguments[2:]
    if arguments[:1] in ([], ["-h"], ["--help"]):
        return f"usage: {__doc__}\noptions and their defaults: {DEFAULTS}"
    with tempfile.TemporaryDirectory(prefix="uopc-stand-in-") as cache:
        os.environ.setdefault("UOPC_CACHE", cache)
        status = subprocess.call([sys.executable, *arguments], env=environment(**options))
    return status if status >= 0 else 128 - status


sys.exit(main(sys.argv[1:]))
