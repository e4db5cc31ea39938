"""A `vllm` or `sglang` command that starts quickly: the real one, forked from a process that has imported it.

`forking_command` writes the executable. That hands its arguments, environment and output to the fork, passes
on SIGTERM, and exits as the fork does. If it is killed, so are the fork and its workers.
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path

COMMAND = """#!{python} -IS
import json, os, signal, socket, sys
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as parent:
    parent.connect({address!r})
    socket.send_fds(parent, [json.dumps([sys.argv, dict(os.environ)]).encode()], [1, 2])
    signal.signal(signal.SIGTERM, lambda *_: parent.send(b"stop"))
    status = int(parent.recv(16))
os.kill(os.getpid(), -status) if status < 0 else sys.exit(status)
"""


@contextlib.contextmanager
def forking_command(path, main, modules, environment):
    """Make `path` call `main`, a "module:function", in a fork of a process that has imported `modules`."""
    address = str(path.with_name("forks"))
    path.write_text(COMMAND.format(python=sys.executable, address=address))
    path.chmod(0o755)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        command = [sys.executable, "-m", __name__, str(listener.fileno()), main, *modules]
        options = {"env": environment, "pass_fds": [listener.fileno()], "cwd": Path(__file__).parents[2]}
        parent = subprocess.Popen(command, stdin=subprocess.PIPE, **options)
    with parent:
        try:
            yield
        finally:
            parent.kill()


def _mind(caller, main):
    """Run one server, and keep it in step with the command that asked for it."""
    request, outputs, *_ = socket.recv_fds(caller, 1 << 20, 2)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (server := os.fork()):
        caller.close()
        os.setsid()
        for number, output in enumerate(outputs, 1):
            os.dup2(output, number)
        sys.argv, environment = json.loads(request)
        os.environ.update(environment)
        sys.exit(pkgutil.resolve_name(main)())
    ended = os.pidfd_open(server)
    try:
        while ended not in select.select([caller, ended], [], [])[0] and caller.recv(16):
            os.kill(server, signal.SIGTERM)
        os.kill(server, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError):
            caller.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(server, 0)[1]))
    except OSError:
        traceback.print_exc()
    os._exit(0)


def _serve(descriptor, main, *modules):
    listener = socket.socket(fileno=int(descriptor))
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # a collection would write to every page that the forks share
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as caller:
            if not os.fork():
                listener.close()
                _mind(caller, main)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
