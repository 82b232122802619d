"""The tuner's handle on a worker process."""

import os
import socket
import subprocess
import sys
import tempfile
import weakref
from multiprocessing.connection import Connection
from typing import IO, Any

from tilewright.kernels.platform.lifeline import describe_exit
from tilewright.tasks.measure.files import file_prefix
from tilewright.tasks.measure.measurer import MAX_TIMEOUT

START_LIMIT = 120.0  # seconds; importing NumPy from a cold network disk is slow

# A BLAS thread spins for a while after its work is done, on a core that a kernel needs.
_ONE_BLAS_THREAD = dict.fromkeys(["OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"], "1")


class WorkerDiedError(Exception):
    """Reads on from "the worker": how it ended, and its last words."""


class Worker:
    """An object in a process of its own, whose methods are called by name. `service` is its class, as `module:name`.

    The process is a new interpreter: a fork would inherit the tuner's threads and memory, and multiprocessing would
    run the user's script again. Starting returns at once; the first call waits.
    """

    def __init__(self, service: str) -> None:
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever default time-out a library has set
        theirs.setblocking(True)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  # an inherited stream would keep our own parent waiting
        arguments = [service, str(theirs.fileno()), str(os.getpid()), file_prefix()]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tilewright.tasks.measure.workers.main", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_BLAS_THREAD,
                process_group=0,  # Ctrl-C is for the tuner, which may still want to confirm its best kernel
            )
        self.connection = Connection(ours.detach())
        self.stop = weakref.finalize(self, _stop, self._process, self.connection, self._output)
        self.calls = 0
        self._ready = False

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        if not self._ready:
            try:
                self.receive(START_LIMIT)
            except TimeoutError:
                raise WorkerDiedError(f"did not start within {START_LIMIT:g} s") from None
            self._ready = True

    def call(self, method: str, *arguments: object, timeout: float) -> Any:
        try:
            self.send(method, *arguments)
            return self.receive(timeout)
        except BaseException as error:
            if not isinstance(error, Exception):  # an interrupt between the two would leave an answer on its way
                self.stop()
            raise

    def send(self, method: str, *arguments: object) -> None:
        self.wait_until_ready()
        self.calls += 1
        try:
            self.connection.send((method, arguments))
        except OSError:
            raise self._death() from None
        except BaseException:
            self.stop()  # half a request may be on its way
            raise

    def receive(self, timeout: float) -> Any:
        """Returns what the method returned, or raises what it raised. After `TimeoutError` the worker is gone."""
        try:
            if not self.connection.poll(min(max(timeout, 0), MAX_TIMEOUT)):
                raise TimeoutError
            value, error = self.connection.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        except BaseException:
            self.stop()  # or its late answer would pass for that of the next request
            raise
        if error is not None:
            raise error
        return value

    def _death(self) -> WorkerDiedError:
        try:
            ending = describe_exit(self._process.wait(timeout=10))
        except subprocess.TimeoutExpired:
            ending = "hung up"
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 2000))
        last_words = self._output.read().decode(errors="replace").strip()
        self.stop()
        return WorkerDiedError(f"{ending}: {last_words}" if last_words else ending)


def _stop(process: subprocess.Popen[bytes], connection: Connection, output: IO[bytes]) -> None:
    process.kill()
    process.wait()
    connection.close()
    output.close()
