"""knn-lm serve."""

import importlib.util
import ipaddress
import os
import socket
import threading
from dataclasses import replace

from datastore.errors import UserError
from datastore.progress import say
from index.service.config import TOKEN_VARIABLE, ServeOptions

_EXTRA = ("fastapi", "prometheus_client", "python_multipart", "uvicorn")
GRACE_SECONDS = 10
# oneDNN and torch's wrapper of it each keep a kernel for every shape. At their default of 1024, requests of
# ever new lengths add half a gigabyte.
KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}


def serve(options: ServeOptions) -> None:
    """Serve until interrupted. Requests under way then get a few seconds to finish."""
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        raise UserError(
            f"Serving needs {', '.join(missing)}. Install the serve extra: pip install '.[serve]'."
        )
    options = replace(options, token=options.token or os.environ.get(TOKEN_VARIABLE))
    with _listen(options) as listener:
        for name, capacity in KERNEL_CACHES.items():
            os.environ.setdefault(name, capacity)
        _run(options, listener)


def _listen(options: ServeOptions) -> socket.socket:
    """Comes before loading, so that a bad address is refused at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            options.host, options.port, type=socket.SOCK_STREAM
        )[0]
        if not (options.token or _is_loopback(address)):
            raise UserError(
                f"--host {options.host} can be reached from other machines, so it needs a token. "
                f"Set {TOKEN_VARIABLE} to a long secret, or pass --token."
            )
        # asyncio turns off Nagle's delay only on sockets that name their protocol.
        return socket.socket(family, kind, protocol, socket.create_server(address, family=family).detach())
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on {options.host}, port {options.port}: {error}. Give another --host or --port."
        ) from error


def _is_loopback(address: tuple[object, ...]) -> bool:
    return ipaddress.ip_address(str(address[0])).is_loopback


def _run(options: ServeOptions, listener: socket.socket) -> None:
    """The calling thread runs the models, and HTTP has a thread of its own."""
    import uvicorn

    from index.service.app import create_app
    from index.service.jobs import Jobs
    from index.service.stores import Stores
    from index.service.worker import Worker

    stores, worker, address = Stores(options), Worker(options.max_batch), listener.getsockname()
    stores.open_all()
    jobs = Jobs(stores, worker)
    app = create_app(stores, worker, jobs, _is_loopback(address))
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=GRACE_SECONDS
    )
    server = uvicorn.Server(config)
    http = threading.Thread(target=server.run, args=([listener],), daemon=True)
    with server.capture_signals():
        http.start()
        jobs.start()
        host = f"[{address[0]}]" if listener.family == socket.AF_INET6 else address[0]
        say(f"Serving {', '.join(stores.served) or 'no store yet'} at http://{host}:{address[1]}")
        try:
            while http.is_alive():
                worker.turn(patience=0.1)
        finally:
            server.should_exit = True
            jobs.stop()
