"""Ending a run on several machines when one of them can no longer answer.

A machine that has lost its power or its network closes no connection, so the others would wait for the whole timeout.
Each rank therefore keeps an idle connection to rank 0, with TCP's keep-alive. Kernels answer those probes, so a rank
that is merely slow, as in a long save, is never taken for dead.
"""

import errno
import os
import selectors
import socket
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn, cast

SILENCE = 45
"""Seconds without an answer, after which a machine counts as dead."""

_PROBES = 8
_CONNECT_SECONDS = 10
_PORT = "liveness-port"


def watch(store: Any, rank: int, host: str) -> None:
    """All ranks call it. ``host`` is rank 0's."""
    if rank == 0:
        family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
        server = socket.create_server(("", 0), family=family, backlog=4096, dualstack_ipv6=family == socket.AF_INET6)
        store.set(_PORT, str(server.getsockname()[1]))
        threading.Thread(target=_watch_others, args=(server,), daemon=True).start()
        return
    try:
        connection = socket.create_connection((host, int(store.get(_PORT))), _CONNECT_SECONDS)
    except OSError as error:
        print(
            f"Notice: rank {rank} cannot open a second connection to {host} ({error}), so the loss of its machine "
            "would show only after --trainer.strategy.timeout. Let the machines reach each other on all ports.",
            flush=True,
        )
        return
    threading.Thread(target=_watch_rank_zero, args=(_keep_alive(connection), host), daemon=True).start()


def _keep_alive(connection: socket.socket) -> socket.socket:
    interval = max(SILENCE // (_PROBES + 1), 1)
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    idle = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE  # type: ignore[attr-defined]
    for option, value in ((idle, interval), (socket.TCP_KEEPINTVL, interval), (socket.TCP_KEEPCNT, _PROBES)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


def _receive(connection: socket.socket) -> bytes | None:
    """Empty if the other process has ended, which torch notices by itself, and None if its machine is silent."""
    try:
        return connection.recv(256)
    except OSError as error:
        return b"" if error.errno == errno.ECONNRESET else None


def _watch_rank_zero(connection: socket.socket, host: str) -> None:
    with connection:
        if (message := _receive(connection)) != b"":
            _abort(host if message is None else message.decode(errors="replace"))


def _watch_others(server: socket.socket) -> None:
    selector = selectors.DefaultSelector()
    selector.register(server, selectors.EVENT_READ)
    hosts: dict[Any, str] = {}
    connection: Any
    while True:
        for key, _ in selector.select():
            if key.fileobj is server:
                with suppress(OSError):
                    connection, address = server.accept()
                    selector.register(_keep_alive(connection), selectors.EVENT_READ)
                    hosts[connection] = address[0].removeprefix("::ffff:")
            elif _receive(cast(socket.socket, connection := key.fileobj)) is None:
                for other in hosts:
                    with suppress(OSError):
                        other.send(hosts[connection].encode())
                _abort(hosts[connection])
            else:
                selector.unregister(connection)
                hosts.pop(connection)
                connection.close()


def _abort(host: str) -> NoReturn:
    """The main thread is inside a collective that will not return."""
    with suppress(OSError):
        print(
            f"Error: the machine {host} has not answered for {SILENCE} seconds. It may have lost its power or its "
            "network. Start the run again with --ckpt_path last.",
            file=sys.stderr,
            flush=True,
        )
    os._exit(1)
