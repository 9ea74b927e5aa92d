"""Detects live updates, so that one version of the model scores a whole file."""

import ipaddress
from collections.abc import Iterable

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.releases import read_releases
from hotrow.client.served import ServedModel
from hotrow.client.transports.base import Endpoint
from hotrow.common.errors import HotrowError
from hotrow.plugin.updates.log import TableLog

_REMEDY = "pass --allow-updates to score each row with the tables as they are at that moment"


def updated_during_run() -> HotrowError:
    return HotrowError(
        "the model's tables or weights were updated during the run, and one version must score "
        f"the whole file; run the command again, or {_REMEDY}"
    )


class TableVersions:
    """Follows the update logs and the weights of one or more copies of a bundle."""

    def __init__(self, bundles: Iterable[Bundle]) -> None:
        self._bundles = list(bundles)
        self._logs = [
            [
                TableLog(bundle.table_folder(table_id), table.width)
                for table_id, table in enumerate(bundle.manifest.tables)
            ]
            for bundle in self._bundles
        ]
        self.at_start, *others = self._read()
        if others:
            raise HotrowError(f"the servers' bundles have received different updates; {_REMEDY}")

    def check_unchanged(self) -> None:
        """Call this after scoring. An update is logged before any lookup can see it."""
        if self._read() != {self.at_start}:
            raise updated_during_run()

    def _read(self) -> set[str]:
        versions = set()
        for bundle, logs in zip(self._bundles, self._logs, strict=True):
            for log in logs:
                log.refresh()
            version = repr([(log.lineage, log.version) for log in logs])
            # A release's number also shows weights that were released and then rolled back.
            if (release := read_releases(bundle.folder).latest).version:
                version += f" {release.version} {release.weights}"
            versions.add(version)
        return versions


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def local_bundle_of(endpoint: Endpoint, served: ServedModel) -> Bundle | None:
    """Return the bundle whose tables a server uses, if that is a folder on this machine."""
    frozen_tables = served.parameters.get("frozen_tables")
    folder = frozen_tables or served.parameters.get("bundle")
    if not folder or not _is_loopback(endpoint.host):
        return None
    try:
        bundle = Bundle.open(folder, ["links"])
    except (HotrowError, OSError):  # The server is in a container, or belongs to another user.
        return None
    if frozen_tables or bundle.manifest.id == served.parameters.get("bundle_id"):
        return bundle
    return None
