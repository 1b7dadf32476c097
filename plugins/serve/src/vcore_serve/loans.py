"""Lends a pipeline of the server's own worker, for work that answers a client while it runs.

The server calls `Service.borrow(model, "module:function")` and gets one end of a connection. Between two jobs, the
worker calls `function(pipe, connection, world)` with the other end, on every rank; only the first has a connection.
No job starts there until the function returns, so it must do so when the connection ends or falls silent.
"""

import json
import queue
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

_LOOPBACK = "127.0.0.1"


@dataclass
class Loan:
    model: str
    target: str
    connection: Connection


def ask(port: int, secret: str, model: str, target: str) -> Connection:
    """Use `send_bytes` and `recv_bytes` on it, since `send` and `recv` pickle."""
    connection = Client((_LOOPBACK, port), authkey=secret.encode())
    connection.send_bytes(json.dumps([model, target]).encode())
    return connection


def listen(secret: str, inbox: "queue.SimpleQueue[Any]") -> int:
    """Put each `Loan` in `inbox` from now on. Returns the port."""
    listener = Listener((_LOOPBACK, 0), backlog=16, authkey=secret.encode())

    def accept() -> None:
        while True:
            with suppress(AuthenticationError, EOFError, OSError):
                connection = listener.accept()
                model, target = json.loads(connection.recv_bytes())
                inbox.put(Loan(model, target, connection))

    threading.Thread(target=accept, daemon=True).start()
    return int(listener.address[1])
