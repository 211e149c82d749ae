"""Runs one rank's script under torchrun, and ends the process before Python takes the interpreter apart.

A worker thread of gloo frees a collective's tensors some time after the caller has gone on, and it needs the GIL for
that. If the interpreter is ending by then, the process aborts with "terminate called without an active exception".
That takes only torch and a busy machine, and neither a barrier nor `destroy_process_group` prevents it.

Threads are still joined, exit handlers still run, and a script that raises still fails.
"""

import atexit
import os
import runpy
import sys

names = None


@atexit.register  # The handler that is registered first runs last.
def leave():
    if names is not None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    del sys.argv[0]
    names = runpy.run_path(sys.argv[0], run_name="__main__")
