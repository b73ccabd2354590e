"""A stand-in for `python` that has torch imported already. Most of a short command is that import.

`serve` imports the libraries, but nothing of gradfuzz, and forks once for each command. `ask` is
what the stand-in runs: it hands over its arguments, environment and open files, passes signals on,
and ends as the command did. Whatever only a new interpreter can honour is given to one. A test of
start-up or of imports asks for one by setting NEW_INTERPRETER.
"""

import contextlib
import fcntl
import gc
import os
import pickle
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading

LIBRARIES = ("numpy", "torch", "torch._dynamo", "torch._decomp.decompositions_for_jvp")
LIBRARIES += ("click", "jinja2", "pydantic.main", "rich.console", "rich.table", "tomlkit")
# What the libraries are imported under, as in gradfuzz's own workers.
IMPORTED_WITH = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "TORCH_CPP_LOG_LEVEL": "WARNING"}
# Variables that start so are read once, as Python starts or torch is imported.
READ_AT_START = ("LANG", "LC_", "LD_", "OMP_", "PYTHON", "TORCH")
PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
MOST_FILES = 32


def start_up_settings(environment):
    settings = {**IMPORTED_WITH, **environment, "PYTHONPATH": ""}
    return {name: value for name, value in settings.items() if name.startswith(READ_AT_START)}


def search_path():
    return [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]


def ask(address, *words):
    files = [int(name) for name in os.listdir("/proc/self/fd")]
    # The listing's own descriptor is closed by now.
    files = [number for number in files if os.path.exists(f"/proc/self/fd/{number}")]
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rwb") as stream:
        server.connect(address)
        settings, torch_file = pickle.load(stream)
        torches = [os.path.join(folder, "torch") for folder in search_path()]
        other_torch = any(os.path.exists(t) and t != os.path.dirname(torch_file) for t in torches)
        # execnet's workers ask for -u, and then write to no buffered stream.
        command = words[words[0] == "-u" :]
        has_flags = command[0].startswith("-") and command[0] not in ("-c", "-m")
        other_settings = settings != start_up_settings(os.environ)
        if "NEW_INTERPRETER" in os.environ or has_flags or other_torch or other_settings:
            os.execv(sys.executable, [sys.executable, *words])
        socket.send_fds(server, [b"."], files)
        pickle.dump((command, files, os.getcwd(), dict(os.environ)), stream)
        stream.flush()
        for number in files:
            os.close(number)
        pid = pickle.load(stream)
        for number in PASSED_ON:
            signal.signal(number, lambda number, frame: os.kill(pid, number))
        status = pickle.load(stream)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def serve(listening, stand_in):
    """Until its standard input closes. A command's process leaves the loop, and ends as usual."""
    settings = start_up_settings(os.environ)
    os.environ.update(IMPORTED_WITH)
    del sys.path[0]
    gc.disable()
    for name in LIBRARIES:
        __import__(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=int(listening)) as listener:
        while True:
            if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
                os._exit(0)
            client = listener.accept()[0]
            if os.fork() == 0:
                break
            client.close()
    # As under a terminal, even if the tests run under nohup.
    for number in (signal.SIGCHLD, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    client.sendall(pickle.dumps((settings, sys.modules["torch"].__file__)))
    if not (received := socket.recv_fds(client, 1, MOST_FILES)[1]):
        os._exit(0)
    with client.makefile("rb") as stream:
        words, numbers, folder, environment = pickle.load(stream)
    if pid := os.fork():
        for descriptor in received:
            os.close(descriptor)
        watch(client, pid)
    client.close()
    take_over(dict(zip(numbers, received, strict=True)), folder, environment)
    sys.executable = stand_in
    run(*words)


def watch(client, pid):
    def end_with_the_client():
        client.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    try:
        threading.Thread(target=end_with_the_client, daemon=True).start()
        client.sendall(pickle.dumps(pid))
        client.sendall(pickle.dumps(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    finally:
        os._exit(0)


def take_over(files, folder, environment):
    # Out of the way first, since one may have arrived under the number that another needs.
    lowest = max(*files, *files.values()) + 1
    moved = {number: fcntl.fcntl(got, fcntl.F_DUPFD, lowest) for number, got in files.items()}
    for descriptor in files.values():
        os.close(descriptor)
    for number, descriptor in moved.items():
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = search_path()
    tempfile.tempdir = None


def run(first, *rest):
    if first == "-m":
        sys.argv[:], sys.path[:0] = rest, [os.getcwd()]
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv[:], sys.path[:0] = ["-c", *rest[1:]], [""]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv[:], sys.path[:0] = [first, *rest], [os.path.dirname(os.path.abspath(first))]
        runpy.run_path(os.path.abspath(first), run_name="__main__")


if __name__ == "__main__":
    {"ask": ask, "serve": serve}[sys.argv[1]](*sys.argv[2:])
