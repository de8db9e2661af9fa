#!/usr/bin/python3
"""Stands in for QEMU. A VM whose profile has a socket beside this file is whatever listens there. Others are real."""

import os
import re
import socket
import sys
import threading
from pathlib import Path


def carry(source: socket.socket, target: socket.socket) -> None:
    try:
        while data := source.recv(1 << 16):
            target.sendall(data)
    except OSError:
        pass
    os._exit(0)


def main() -> None:
    profile = sys.argv[sys.argv.index("-name") + 1].rsplit("-", 1)[0]
    path = Path(__file__).with_name(f"{profile}.sock")
    if not path.exists():
        os.execv("/usr/bin/qemu-system-x86_64", sys.argv)
    number = re.findall(r"id=port1,fd=(\d+)", " ".join(sys.argv))[0]
    executor, _ = socket.socket(fileno=int(number)).accept()
    guest = socket.socket(socket.AF_UNIX)
    guest.connect(str(path))
    threading.Thread(target=carry, args=(executor, guest)).start()
    carry(guest, executor)


if __name__ == "__main__":
    main()
