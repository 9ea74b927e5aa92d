"""The connection to Redis: one server or a Cluster, with a password and TLS if configured."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotrow.common.errors import HotrowError, require
from hotrow.hps_config.config import PASSWORD_VARIABLE, redis_password
from hotrow.hps_config.stores import VolatileDb, split_addresses
from hotrow.plugin.stores.redis_tls import tls_connection_class

Command = Sequence[Any]
"""A command's name and arguments. In `read`, HMGET takes its fields as one array of integers."""


@functools.lru_cache(maxsize=1 << 14)
def _pack_name_and_key(name: str, key: str, other_arguments: int) -> bytes:
    return f"*{other_arguments + 2}\r\n${len(name)}\r\n{name}\r\n${len(key)}\r\n{key}\r\n".encode()


def _pack(command: Command) -> bytes:
    """Encode a read in RESP, with NumPy.

    redis-py needs a Python object for each field, and sends nothing until a whole pipeline is
    packed. `hotrow bench stores` compares the two: lookups of 4,096 rows of 128 values are 1.3
    to 1.5 times as fast this way from a Cluster of three, and 1.2 times from one server.
    """
    if len(command) == 2:
        return _pack_name_and_key(*command, 0)
    name, key, fields = command
    items = np.empty(len(fields), [("size", "S4"), ("field", fields.dtype), ("end", "S2")])
    items["size"], items["field"], items["end"] = f"${fields.itemsize}\r\n", fields, "\r\n"
    return _pack_name_and_key(name, key, len(fields)) + items.tobytes()


def _with_fields_as_bytes(command: Command) -> Command:
    if len(command) == 2:
        return command
    name, key, fields = command
    return (name, key, *fields.view(f"V{fields.itemsize}").tolist())


class RedisClient:
    """Connects on first use, and again after any failure.

    It is also a circuit breaker. After a timeout, commands fail at once until `check_health`
    succeeds, so that requests do not queue up behind a server that hangs.
    """

    def __init__(self, settings: VolatileDb, timeout_ms: int) -> None:
        self.settings, self._redis = settings, require("redis", "stores")
        errors = self._redis.exceptions
        self._errors = (errors.RedisError, errors.RedisClusterException, OSError)
        # With its retries, a command fails in time for the lookup to report the cause.
        self._timeout = timeout_ms / 1000 / 4
        self._client: Any = None
        self._connecting = threading.Lock()
        self._request_slots = threading.Semaphore(settings.num_node_connections)
        self._timeout_error = ""

    def error(self, problem: str) -> HotrowError:
        return HotrowError(f"Redis at {self.settings.address}: {problem}")

    def run(self, commands: Sequence[Command], raise_on_error: bool = True) -> list[Any]:
        """Send one pipeline. Without `raise_on_error`, a refused command's result is its error."""
        with self._request_slots:
            self._fail_if_hung()
            return self._execute(commands, raise_on_error)

    def read(self, groups: Sequence[Sequence[Command]]) -> list[list[Any]]:
        """Send groups of reads, each for one hash slot, and return each group's replies."""
        with self._request_slots:
            self._fail_if_hung()
            try:
                replies = self._read_from_nodes(groups)
            except self._redis.TimeoutError as error:
                raise self._describe(error) from None
            except self._errors:
                # redis-py's pipeline follows a moved slot or a failover, or else names the cause.
                replies = self._read_through_pipeline(groups)
        remaining = iter(replies)
        return [[next(remaining) for _ in group] for group in groups]

    def check_health(self, keys: Sequence[str]) -> None:
        """Fail unless the nodes that hold these keys answer."""
        try:
            client = self._connected()
            key_by_pool = {self._pool_for(client, key): key for key in keys}
        except self._errors:
            key_by_pool = dict(enumerate(keys))  # The pipeline refreshes the map of the Cluster.
        self._execute([("HLEN", key) for key in key_by_pool.values()])
        self._timeout_error = ""

    def _fail_if_hung(self) -> None:
        if problem := self._timeout_error:
            raise self.error(problem)

    def _execute(self, commands: Sequence[Command], raise_on_error: bool = True) -> list[Any]:
        try:
            pipeline = self._connected().pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute(raise_on_error=raise_on_error))
        except self._errors as error:
            raise self._describe(error) from None

    def _describe(self, error: Exception) -> HotrowError:
        # A pipeline's error quotes its command, including the rows.
        cause = str(error).rpartition("caused error: ")[2]
        # A server that has no AUTH command quotes the password back.
        cause = cause.partition(", with args beginning with")[0]
        if isinstance(error, self._redis.TimeoutError):
            self._timeout_error = cause
        elif isinstance(error, self._redis.AuthenticationError):
            cause += f" (the password comes from the JSON or from {PASSWORD_VARIABLE})"
        return self.error(cause)

    def _read_through_pipeline(self, groups: Sequence[Sequence[Command]]) -> list[Any]:
        commands = [command for group in groups for command in group]
        return self._execute([_with_fields_as_bytes(command) for command in commands])

    def _read_from_nodes(self, groups: Sequence[Sequence[Command]]) -> list[Any]:
        """Each group is sent as soon as it is packed, so Redis works while the next is packed."""
        client = self._connected()
        connections: dict[Any, Any] = {}
        awaited = []
        try:
            for group in groups:
                pool = self._pool_for(client, key=group[0][1])
                if pool not in connections:
                    connections[pool] = pool.get_connection()
                connections[pool].send_packed_command([b"".join(map(_pack, group))])
                awaited += [connections[pool]] * len(group)
            return [connection.read_response() for connection in awaited]
        except BaseException:
            for connection in connections.values():
                connection.disconnect()  # Otherwise the next request would read these replies.
            raise
        finally:
            for pool, connection in connections.items():
                pool.release(connection)

    def _pool_for(self, client: Any, key: str) -> Any:
        if isinstance(client, self._redis.RedisCluster):
            return client.get_redis_connection(client.get_node_from_key(key)).connection_pool
        return client.connection_pool

    def _connected(self) -> Any:
        with self._connecting:
            if self._client is None:
                self._client = self._connect()
            return self._client

    def _connect(self) -> Any:
        redis, options = self._redis, self._options()
        addresses = split_addresses(self.settings.address)
        host, port = addresses[0]
        if len(addresses) == 1:
            single = redis.Redis.from_pool(redis.ConnectionPool(host=host, port=port, **options))
            hello = single.execute_command("HELLO", 2)
            if hello[hello.index(b"mode") + 1] != b"cluster":
                return single
            single.close()
        # redis-py passes the connection class on to each node's pool only if it is given a URL.
        return redis.RedisCluster(
            url=f"redis://[{host}]:{port}" if ":" in host else f"redis://{host}:{port}",
            startup_nodes=[redis.cluster.ClusterNode(*address) for address in addresses],
            dynamic_startup_nodes=False,
            **options,
        )

    def _options(self) -> dict[str, Any]:
        redis, settings = self._redis, self.settings
        options = {
            "socket_timeout": self._timeout,
            "socket_connect_timeout": self._timeout,
            "socket_keepalive": True,
            "protocol": 2,
            # `_request_slots` sets the limit, because at its own limit redis-py fails at once.
            "max_connections": 2**31,
            # One retry covers a connection that a restarted server has closed.
            "retry": redis.retry.Retry(redis.backoff.NoBackoff(), 1),
        }
        password = redis_password(settings)
        if password or settings.user_name not in ("", "default"):
            # Some versions of redis-py show a plain `password` option in their reprs.
            options["credential_provider"] = redis.UsernamePasswordCredentialProvider(
                settings.user_name, password
            )
        if settings.enable_tls:
            options["connection_class"] = tls_connection_class(redis, settings)
        return options
