"""Holding a folder where the system has no lock to give: at a URL, or on a disk without flock.

The holder is whoever made the highest-numbered file in the lease's folder, and it rewrites that file every
few seconds. A successor makes the next number once the file has stood still for `SECONDS`. Each side
measures on its own clock, so the machines' clocks need not agree.
"""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from launcher.common import progress
from launcher.common.errors import LauncherError
from launcher.storage import fence
from launcher.storage.fence import LeaseLost
from launcher.storage.files import Location
from launcher.storage.remote import RemotePath
from launcher.storage.retries import pause

FORMAT_VERSION = 1
SECONDS = 30.0
_RENEWALS = 10  # in that time
_SIGNS_OF_LIFE = 3  # a killed holder's last write may still land, and a leaving one takes a renewal to say so


class Held(Exception):
    """By a live process."""


class Lease:
    def __init__(self, guarded: Location, name: str = ".lease") -> None:
        self.guarded, self.folder = guarded, guarded / name
        self.number = 0
        self.state: dict[str, Any] = {}
        self.good_until, self.lost = 0.0, False
        self.renewing, self.released = threading.Lock(), threading.Event()

    def acquire(self, patience: float) -> None:
        """`patience` is the seconds to wait for a holder that is leaving. Raises Held."""
        self.state = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex, **_this_process()}
        self.folder.mkdir(parents=True, exist_ok=True)
        while True:
            last, theirs = self._wait_until_free(patience)
            if self._claim(last + 1):
                break
        self.number = last + 1
        threading.Thread(target=self._keep_renewing, name="lease", daemon=True).start()
        if self._read(last) != theirs:  # it woke at the last moment, and may write until its time is up
            pause(SECONDS)
        fence.checks[str(self.guarded)] = self.check
        for number in self._numbers():
            if number < self.number:
                self._file(number).unlink(missing_ok=True)

    def follow(self, number: int) -> None:
        """Write under the lease that another process holds for this one."""
        self.number = number
        fence.checks[str(self.guarded)] = self._check_newest

    def check(self) -> None:
        if self.lost or time.monotonic() > self.good_until:
            self._renew()

    def is_anothers(self) -> bool:
        """Whether a process that may be alive holds it, and this one does not write for that."""
        if str(self.guarded) in fence.checks or not self.folder.exists():
            return False
        number = max(self._numbers(), default=0)
        return not _is_free(number, self._read(number))

    def announce_release(self) -> None:
        """It only sets a flag, so a signal handler may call it."""
        self.state["leaving"] = True

    def release(self) -> None:
        self.released.set()
        fence.checks.pop(str(self.guarded), None)
        if "id" in self.state and self.number:  # and not a follower
            self.state["released"] = True
            with suppress(OSError, LauncherError):  # then it runs out
                self._renew()

    def _wait_until_free(self, patience: float) -> tuple[int, dict[str, Any]]:
        began = still_since = looked = time.monotonic()
        seen: tuple[int, dict[str, Any]] | None = None
        changes = -1
        while True:
            asked = time.monotonic()
            number = max(self._numbers(), default=0)
            state = self._read(number)
            if not state and seen and seen[0] == number:  # on a disk, the file is empty while it is rewritten
                state = seen[1]
            if _is_free(number, state):
                return number, state
            now = time.monotonic()
            if (number, state) != seen:
                seen, changes, still_since = (number, state), changes + 1, now
            elif now - looked > SECONDS / 3:  # an outage, in which the holder could not renew either
                still_since = now
            if asked - still_since > SECONDS:
                return number, state
            if changes >= _SIGNS_OF_LIFE and not (state.get("leaving") and now - began < patience):
                raise Held
            looked = now
            pause(SECONDS / _RENEWALS / 6)

    def _claim(self, number: int) -> bool:
        file, content = self._file(number), json.dumps(self.state).encode()
        if isinstance(file, RemotePath):
            file.create(content)
        else:
            with suppress(FileExistsError), file.open("xb") as opened:
                opened.write(content)
        return self._read(number).get("id") == self.state["id"] and max(self._numbers()) == number

    def _keep_renewing(self) -> None:
        progress.ignore_this_thread()
        while not (self.released.wait(SECONDS / _RENEWALS) or self.lost):
            with suppress(OSError, LauncherError):  # the next write meets it too
                self._renew()

    def _renew(self) -> None:
        """It writes and then looks, and a successor claims and then looks, so one sees the other."""
        with self.renewing:
            began, file = time.monotonic(), self._file(self.number)
            if not self.lost:
                self.state["renewals"] = self.state.get("renewals", 0) + 1
                content = json.dumps(self.state).encode()
                if isinstance(file, RemotePath):
                    file.write_bytes(content, fenced=False)
                else:
                    file.write_bytes(content)
            self._check_newest()
            self.good_until = began + SECONDS / 2  # the other half is for a write that is under way

    def _check_newest(self) -> None:
        self.lost = self.lost or max(self._numbers(), default=0) > self.number
        if self.lost:
            raise LeaseLost(
                f"Another run has taken over {self.guarded}, since this one was silent for {SECONDS:g} s. "
                "This one stops without saving; leave the other to go on."
            )

    def _numbers(self) -> list[int]:
        return [int(path.name) for path in self.folder.iterdir() if path.name.isdecimal()]

    def _file(self, number: int) -> Location:
        return self.folder / f"{number:08d}"

    def _read(self, number: int) -> dict[str, Any]:
        try:
            return dict(json.loads(self._file(number).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}


def _this_process() -> dict[str, Any]:
    """`machine` is the same only for processes that see the same process ids."""
    machine = None
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        machine = f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return {"machine": machine, "pid": os.getpid()}


def _is_free(number: int, state: dict[str, Any]) -> bool:
    return not number or "released" in state or _has_died(state)


def _has_died(state: dict[str, Any]) -> bool:
    """Known only on the holder's own machine, where it spares the wait."""
    if not state.get("machine") or state["machine"] != _this_process()["machine"]:
        return False
    try:
        return psutil.Process(state["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False
