"""Answers the benchmark's requests, on the socket whose descriptor is the one argument."""

import json
import os
import sys
import traceback
from multiprocessing.connection import Connection

from .workloads import Workloads


def _serve(connection: Connection) -> None:
    workloads = Workloads()
    while True:
        try:
            name, *arguments = json.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            return
        try:
            reply = {"value": getattr(workloads, name)(*arguments)}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        connection.send_bytes(json.dumps(reply).encode())


os.set_inheritable(int(sys.argv[1]), False)
_serve(Connection(int(sys.argv[1])))
