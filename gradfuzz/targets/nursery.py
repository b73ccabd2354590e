"""Starting the process that workers are forked from. It imports no torch, so it can go first."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys

from gradfuzz.targets.logs import last_words, log_file
from gradfuzz.targets.messages import send
from gradfuzz.targets.spec import TargetSpec

# To end the workers and remove their files.
_CLOSING_SECONDS = 10.0


class Nursery:
    """The process that workers are forked from. Any number of targets can share one.

    Requests go one way and are never answered here, so none waits for another.
    """

    def __init__(self, spec: TargetSpec, *, searching: bool = True) -> None:
        """For a search it imports ahead even what only some cases need."""
        self._orders = spec, searching
        self._folder_numbers = itertools.count()
        # Whether it ever got as far as a worker. Until then it has nothing to clear away.
        self.has_forked = False
        self._launch()

    def _launch(self) -> None:
        self.has_forked = False
        self._control, theirs = socket.socketpair()
        self._log = log_file()
        environment = {
            # Huge pages where the system offers them: large tensors otherwise wait on page faults.
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
            **os.environ,
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
            # A higher level hides the notice of a CPU fallback. It is read when torch is imported.
            "TORCH_CPP_LOG_LEVEL": "WARNING",
            # The modules that this process can see, and no others from the working folder.
            "PYTHONPATH": os.pathsep.join(_search_path()),
        }
        # `main` turns the collector on again, once all is imported.
        boot = "import gc, sys; gc.disable(); del sys.path[0]; "
        boot += "from gradfuzz.targets.forking import main; main()"
        # A session of its own keeps Ctrl-C from the workers, where it would look like a crash.
        self.process = subprocess.Popen(
            [sys.executable, "-c", boot, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[theirs.fileno()],
            env=environment,
            start_new_session=True,
        )
        theirs.close()
        send(self._control, self._orders)

    def new_folder(self) -> str:
        """The name of a scratch folder that no worker has used."""
        return str(next(self._folder_numbers))

    def fork(self, spec: TargetSpec, folder: str, descriptors: list[int]) -> None:
        """Asks for a worker. If none comes, the sockets among `descriptors` close.

        The worker has the working folder and the search path that this process has now.
        """
        if self.process.poll() is not None:
            self.close()
            self._launch()
        with contextlib.suppress(OSError):
            send(self._control, (spec, folder, os.getcwd(), _search_path()))
            socket.send_fds(self._control, [b"."], descriptors)

    def last_words(self) -> str:
        return "" if self._log.closed else last_words(self._log)

    def close(self) -> None:
        self._control.close()
        try:
            self.process.wait(_CLOSING_SECONDS if self.has_forked else 0)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._log.close()


def _search_path() -> list[str]:
    return [os.path.abspath(path) for path in sys.path]
