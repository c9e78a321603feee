"""A process that imports some modules once, and then forks a `slotwise` for each request.

`python fork_server.py SOCKET MODULE...` runs until the socket closes. A request is four
descriptors: a connection for that one process, and its stdin, stdout and stderr. The connection
brings the arguments, environment and folder, and is sent the process id and then the exit code.
"""

import gc
import importlib
import os
import runpy
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection


def reap(*_):
    """Unlike ignoring the signal, this keeps the children's CPU time on the books."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def next_request(requests):
    """Returns only in a child, with the descriptors of the request that it was forked for."""
    signal.signal(signal.SIGCHLD, reap)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            requests.close()
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def fork_watched(connection, streams):
    """Returns only in a child. Its parent stays to report the exit code."""
    if (pid := os.fork()) == 0:
        return
    try:
        for descriptor in streams:
            os.close(descriptor)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def become(connection, streams):
    arguments, env, cwd = connection.recv()
    os.setsid()
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    connection.send(os.getpid())
    connection.close()


def main(descriptor, *modules):
    gc.disable()
    # As `slotwise` does before it imports gRPC.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    own, *streams = next_request(socket.socket(fileno=int(descriptor)))
    connection = Connection(own)
    fork_watched(connection, streams)
    become(connection, streams)
    runpy.run_module("slotwise.cli", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
