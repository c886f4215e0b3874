"""Keeps a script's Python off the network. Compiled code and other programs that it starts are beyond this."""

import os
import socket
from typing import Any

_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "WANDB_MODE": "disabled", "OTEL_SDK_DISABLED": "true"}


def install(warnings: list[str]) -> None:
    def refuse(address: object) -> OSError:
        warnings.append(f"The script tried to reach {address}, and the probe did not let it.")
        return OSError(f"memtwin keeps a script off the network, so it cannot reach {address}")

    def guard(name: str) -> None:
        method = getattr(socket.socket, name)

        def guarded(self: socket.socket, *args: Any) -> Any:
            if self.family in (socket.AF_INET, socket.AF_INET6):
                raise refuse(args[-1])
            return method(self, *args)

        setattr(socket.socket, name, guarded)

    def look_up(host: object, *_: Any, **__: Any) -> Any:
        raise refuse(host)

    os.environ.update(_OFFLINE)
    for name in ("connect", "connect_ex", "sendto"):
        guard(name)
    socket.getaddrinfo = look_up
    # Logs often name the address of their own host.
    own = socket.gethostname(), "localhost"
    socket.gethostbyname = lambda host: "127.0.0.1" if host in own else look_up(host)
