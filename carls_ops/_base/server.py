"""The server, with TensorFlow's errors."""

from carls_lite import _server
from carls_ops._base.errors import as_tensorflows


class Server(_server.Server):
    """Holds tables that programs share by passing its `address` as their `service_address`.

    It serves from threads of this process, from when it is made until `stop`. The arguments are the
    options of `carls-ops serve`.

    >>> with carls.Server() as server:
    ...     writer = carls.Table(2, name="items", service_address=server.address)
    ...     reader = carls.Table(2, name="items", service_address=server.address)
    ...     writer.assign(["tea"], [[1, 2]])
    ...     reader.lookup("tea").numpy().tolist()
    [1.0, 2.0]

    Args:
        host: Where to listen. Another than loopback needs TLS and a token, or `insecure`.
        port: With 0, any free one.
        data_dir: Where tables are loaded from and saved. Without it they end with the server.
        save_every: The seconds between saves of the tables that have changed, which empty the log.
        sync_every: The seconds of writes that a crash of the machine may lose. With 0, each write
            is on the disk before its reply. The end of the process alone loses none.
        tls_cert: A PEM file of the server's certificate, and any that lead to its root.
        tls_key: A PEM file of that certificate's key.
        token_file: A file of one line, which every call must then present.
        insecure: Allows any `host` without TLS and a token.
        max_memory: Bytes, or a size such as `"8GB"`. Past it, the tables gain no rows, unless they
            have a `rows_dir`.
        rows_dir: Working space on a fast local disk, for the rows that `max_memory` does not hold.
            A follower's is by default `~/.cache/carls-ops`.
        train_when_full: At `max_memory`, a step trains the rows that exist and leaves its new keys
            out. Otherwise it is refused.
        follow: The directory of an `Archive`. The server then holds just its tables, read-only, and
            keeps them at its latest whole version.
        at: A label to follow in place of that, or the number of a version to stay at.
        follow_every: The seconds between looks at the archive: by default 0.2, or 2 on S3 and GCS.
        tags: For some tables' names, a CSV or Parquet file with the columns `key` and `tag`. Its
            tags add to the table's own, and it may be replaced at any time.
        http_port: Also serves JSON, probes and metrics over HTTP, on this port, or any with 0.
    """

    __init__ = as_tensorflows()(_server.Server.__init__)
    _start = as_tensorflows()(_server.Server._start)
    stop = as_tensorflows()(_server.Server.stop)
