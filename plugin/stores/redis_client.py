"""The connection to Redis: one server or a Cluster, with a password and TLS if configured."""

import ssl
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError, require
from hotrow.hps_config.stores import VolatileDb, split_addresses

Command = Sequence[object]


def _pack_hmget(name: str, fields: NDArray[np.integer]) -> bytes:
    """The library packs field by field, in Python, which takes as long as Redis does to answer."""
    items = np.empty(len(fields), [("size", "S4"), ("field", fields.dtype), ("end", "S2")])
    items["size"], items["field"], items["end"] = f"${fields.itemsize}\r\n", fields, "\r\n"
    head = f"*{len(fields) + 2}\r\n$5\r\nHMGET\r\n${len(name)}\r\n{name}\r\n"
    return head.encode() + items.tobytes()


def _tls_context(settings: VolatileDb) -> ssl.SSLContext:
    """As in HPS, the server needs a certificate from the one authority, under any name. The
    library's own context also trusts the system's, so any web site's certificate would pass."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    authority, own = Path(settings.tls_ca_certificate), Path(settings.tls_client_certificate)
    try:
        if authority.is_dir():
            context.load_verify_locations(capath=authority)
        else:
            context.load_verify_locations(cafile=authority)
    except OSError as error:
        raise HotrowError(
            f"tls_ca_certificate: cannot load {authority}, expected PEM or a folder: {error}"
        ) from None
    try:
        if own.is_file():
            # With no password at all, OpenSSL would wait for one from the terminal.
            context.load_cert_chain(own, settings.tls_client_key, password="")
    except OSError as error:
        raise HotrowError(
            f"tls_client_certificate, tls_client_key: cannot load {own} and "
            f"{settings.tls_client_key}, expected PEM with no passphrase: {error}"
        ) from None
    return context


class RedisClient:
    """Connects on first use, and again after any failure."""

    def __init__(self, settings: VolatileDb, timeout_ms: int) -> None:
        self.settings, self._library = settings, require("redis", "stores")
        # Short enough that a lookup hears the cause before its own time is up.
        self._timeout = timeout_ms / 1000 / 4
        self._client: Any = None
        self._turns = threading.Semaphore(settings.num_node_connections)
        self._connecting = threading.Lock()

    def run(self, commands: Sequence[Command], keeps_refusals: bool = False) -> list[Any]:
        """One pipeline, which a Cluster's nodes work on side by side. If it `keeps_refusals`, a
        command that Redis refuses has the error as its result."""
        errors = self._library.exceptions
        try:
            with self._turns:
                pipeline = self._connected().pipeline(transaction=False)
                for command in commands:
                    pipeline.execute_command(*command)
                return list(pipeline.execute(raise_on_error=not keeps_refusals))
        except (errors.RedisError, errors.RedisClusterException, OSError) as error:
            # A pipeline's error quotes its command, rows and all.
            cause = str(error).rpartition("caused error: ")[2]
            # A server that has no AUTH command quotes the password back.
            cause = cause.partition(", with args beginning with")[0]
            raise HotrowError(f"Redis at {self.settings.address}: {cause}") from None

    def read_hashes(self, requests: Sequence[tuple[str, NDArray[np.integer]]]) -> list[Any]:
        """An HMGET for each hash and its fields, each sent as soon as it is packed."""
        errors = self._library.exceptions
        try:
            with self._turns:
                return self._read_directly(requests)
        except (errors.RedisError, errors.RedisClusterException, OSError):
            # The library's pipeline follows a moved slot or a failover, or else names the cause.
            return self.run(
                [("HMGET", name, *(f.tobytes() for f in fields)) for name, fields in requests]
            )

    def _read_directly(self, requests: Sequence[tuple[str, NDArray[np.integer]]]) -> list[Any]:
        client, connections, order = self._connected(), {}, []
        in_cluster = isinstance(client, self._library.RedisCluster)
        try:
            for name, fields in requests:
                node = (
                    client.get_redis_connection(client.get_node_from_key(name))
                    if in_cluster
                    else client
                )
                if node.connection_pool not in connections:
                    connections[node.connection_pool] = node.connection_pool.get_connection()
                order.append(connections[node.connection_pool])
                order[-1].send_packed_command([_pack_hmget(name, fields)])
            return [connection.read_response() for connection in order]
        except BaseException:
            for connection in connections.values():
                connection.disconnect()  # Or the next request would read this one's replies.
            raise
        finally:
            for pool, connection in connections.items():
                pool.release(connection)

    def _connected(self) -> Any:
        with self._connecting:
            if self._client is None:
                self._client = self._connect()
            return self._client

    def _connect(self) -> Any:
        redis, options = self._library, self._options()
        addresses = split_addresses(self.settings.address)
        if len(addresses) == 1:
            host, port = addresses[0]
            single = redis.Redis.from_pool(redis.ConnectionPool(host=host, port=port, **options))
            if single.execute_command("HELLO", 2)[9] != b"cluster":
                return single
            single.close()
        nodes = [redis.cluster.ClusterNode(*address) for address in addresses]
        # Given as a URL, the options reach each node's pool whole, the connection class included.
        url = f"redis://[{nodes[0].host}]" if ":" in nodes[0].host else f"redis://{nodes[0].host}"
        return redis.RedisCluster(
            url=f"{url}:{nodes[0].port}",
            startup_nodes=nodes,
            dynamic_startup_nodes=False,
            **options,
        )

    def _options(self) -> dict[str, Any]:
        redis, settings = self._library, self.settings
        options = {
            "socket_timeout": self._timeout,
            "socket_connect_timeout": self._timeout,
            "socket_keepalive": True,
            "protocol": 2,
            # `_turns` is the limit. Beyond its own, the library fails instead of waiting.
            "max_connections": 2**31,
            # One more try covers a connection that a restarted server has closed.
            "retry": redis.retry.Retry(redis.backoff.NoBackoff(), 1),
        }
        if settings.password or settings.user_name not in ("", "default"):
            # Some versions of the library show a plain `password` option in their reprs.
            options["credential_provider"] = redis.UsernamePasswordCredentialProvider(
                settings.user_name, settings.password
            )
        if settings.enable_tls:
            options["connection_class"] = self._tls_connection_class()
        return options

    def _tls_connection_class(self) -> type:
        context, name = _tls_context(self.settings), self.settings.tls_server_name_identification

        class NamedConnection(self._library.SSLConnection):  # type: ignore[name-defined, misc]
            """Sends the configured server name, where the library would send the address."""

            def _wrap_socket_with_ssl(self, sock: Any) -> ssl.SSLSocket:
                return context.wrap_socket(sock, server_hostname=name or self.host)

        return NamedConnection
