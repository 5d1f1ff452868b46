"""Runs real `perdure` processes by forking, so that PyTorch is imported only once.

Each line of standard input is a JSON request, and is answered by a line of results.
"""

import gc
import itertools
import json
import os
import sys
import tempfile
import time

import numpy as np

import perdure
from perdure.cli import main

FILE_EVENTS = ("open", "os.chmod", "os.link", "os.remove", "os.rename")


def run_command(arguments, output, request):
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
    events = itertools.count()

    def signal_at_step(event, details):
        is_ours = event in FILE_EVENTS and request["folder"] in str(details[0])
        if is_ours and next(events) == request["at_step"]:
            os.kill(os.getpid(), request["signal"])

    if "at_step" in request:
        sys.addaudithook(signal_at_step)
    sys.argv = ["perdure", *arguments]
    status = 70
    try:
        main()
    except SystemExit as ended:
        status = ended.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stdout.flush()
        os._exit(status)


def serve(request):
    children = []
    for arguments in request["commands"]:
        output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        children.append((os.fork() or run_command(arguments, output, request), output))
    if "after_seconds" in request:
        time.sleep(request["after_seconds"])
        os.kill(children[0][0], request["signal"])
    for child, output in children:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with output:
            output.seek(0)
            yield status, output.read()


if __name__ == "__main__":
    for head in ("exact", "mlp"):  # These do all of the imports.
        perdure.Model(head, width=8, epochs=1).learn(np.eye(2), ["a", "b"])
    gc.freeze()
    for line in sys.stdin:
        print(json.dumps(list(serve(json.loads(line)))), flush=True)
