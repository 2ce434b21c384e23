"""CARLS's way to run a server in this process. `carls.Server` has more options."""

import dataclasses

from carls_lite import _checks
from carls_ops._base.server import Server

__all__ = ["KbsServerHelper", "KnowledgeBankServiceOptions"]


@dataclasses.dataclass
class KnowledgeBankServiceOptions:
    """The options of a `KbsServerHelper`.

    Attributes:
        run_locally: Must be true: a server for other machines needs the options of `carls.Server`.
        port: With -1, any free one.
        num_threads: For the tables' arithmetic. More than the machine's cores are not used.
    """

    run_locally: bool = True
    port: int = -1
    num_threads: int = 100


class KbsServerHelper:
    """Serves on loopback, from when it is made until `Terminate`. It saves nothing.

    >>> server = carls.KbsServerHelper(carls.KnowledgeBankServiceOptions(True, -1, 10))
    >>> config = carls.DynamicEmbeddingConfig(embedding_dimension=4)
    >>> carls.dynamic_embedding_lookup(["tea"], config, "words", server.address()).shape
    TensorShape([1, 4])
    >>> server.Terminate()
    """

    def __init__(self, options: KnowledgeBankServiceOptions) -> None:
        _checks.instance("options", options, KnowledgeBankServiceOptions)
        if not _checks.flag("run_locally", options.run_locally):
            raise ValueError(
                "run_locally is False, but a server that other machines can reach needs TLS and a "
                "token, or insecure=True. Use carls.Server or `carls-ops serve`."
            )
        self._server = Server.__new__(Server)
        self._server._start(
            "127.0.0.1",
            max(_checks.integer("port", options.port, -1, 65535), 0),
            threads=_checks.integer("num_threads", options.num_threads, 1, 2**31 - 1),
        )

    def address(self) -> str:
        return self._server.address

    def port(self) -> int:
        return self._server.port

    def Terminate(self) -> None:
        self._server.stop()

    def WaitForTermination(self) -> None:
        self._server.wait()
