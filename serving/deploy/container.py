"""Writes an image based on NVIDIA's Triton, and the files that run it in Compose or Kubernetes."""

import importlib.metadata
import json
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import CONFIG, TEXT
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import PASSWORD_VARIABLE
from hotrow.plugin import _native
from hotrow.plugin.table_configs import read_table_configs
from hotrow.serving.deploy.files import fill, writing_deployment
from hotrow.serving.deploy.monitoring import ALERTS, DASHBOARD, add_monitoring
from hotrow.serving.deploy.replica import check_can_own_a_copy
from hotrow.serving.triton.repository.settings import ServingSettings

_IMAGE_FILES = ["Dockerfile", "entrypoint.sh"]
_TEXT_NEEDS = " tokenizers \\\n    && python3 -m hotrow.serving.triton.strings_environment"
_SOURCE = "hotrow"
_CACHE = "/var/cache/models"
_PACKAGE = Path("src", "hotrow")
# The memory that Triton, the CUDA runtime and an engine's build need, apart from the tables.
_SPARE_GIBIBYTES = 8


@dataclass(frozen=True)
class Container:
    bundle: Bundle
    gpus: list[int]
    triton_image: str
    source: Path
    """hotrow's source tree, from which the image builds the plugin."""

    @property
    def name(self) -> str:
        """A name that is valid for an image, a Compose project and a Kubernetes object."""
        model = ServingSettings.of(self.bundle).name or self.bundle.manifest.model
        return "-".join(["hotrow", *re.findall("[a-z0-9]+", model.lower()[:50])])


def _likely_sources() -> list[Path]:
    """Return the tree that this hotrow runs from, and the one that pip installed it from."""
    places = [Path(__file__).resolve().parents[2]]
    for installed in importlib.metadata.distributions(name="hotrow"):
        origin = urlsplit(json.loads(installed.read_text("direct_url.json") or "{}").get("url", ""))
        if origin.scheme == "file":
            places.append(Path(unquote(origin.path)))
    return places


def find_source(given: Path | None) -> Path:
    places = [given] if given else _likely_sources()
    for place in places:
        if (place / "CMakeLists.txt").is_file() and (place / _PACKAGE).is_dir():
            return place
    raise HotrowError(
        f"found no source of hotrow in {', '.join(map(str, places))}; give its folder as --source"
    )


def _copy_source(source: Path, target: Path) -> None:
    linked = [Path(entry.name) for entry in (source / _PACKAGE).iterdir() if entry.is_symlink()]
    built = shutil.ignore_patterns("__pycache__", "*.so")
    for folder in (_PACKAGE, *linked):
        shutil.copytree(source / folder, target / folder, symlinks=True, ignore=built)
    for name in ("CMakeLists.txt", "LICENSE", "pyproject.toml", "README.md"):
        shutil.copy(source / name, target)


def _write(container: Container, out: Path, names: list[str], values: dict[str, object]) -> None:
    settings = ServingSettings.of(container.bundle)
    engine_flags = []
    if settings.precision:
        engine_flags.append(f"--precision={settings.precision}")
    if settings.max_batch:
        engine_flags.append(f"--max-batch={settings.max_batch}")
    # A container numbers the GPUs that it is given from 0.
    inside = ",".join(map(str, range(len(container.gpus))))
    values = values | {
        # The links can be trusted, because the entry point makes them itself.
        "trust": "links,stores" if container.bundle.stores else "links",
        "password_variable": PASSWORD_VARIABLE,
        "name": container.name,
        "cache": _CACHE,
        "triton_image": container.triton_image,
        "text_needs": _TEXT_NEEDS if (container.bundle.folder / TEXT).exists() else "",
        "engine_flags": " ".join(engine_flags),
        "serve_flags": json.dumps([f"--gpus={inside}"]),
    }
    with writing_deployment(out, [*_IMAGE_FILES, *names, DASHBOARD, ALERTS, _SOURCE]) as draft:
        fill(draft, [*_IMAGE_FILES, *names], values)
        add_monitoring(draft)
        _copy_source(container.source, draft / _SOURCE)


def write_docker(container: Container, out: Path) -> None:
    values: dict[str, object] = {
        # Compose would take a single $ for a variable.
        "bundle": json.dumps(str(container.bundle.folder).replace("$", "$$")),
        "gpus": json.dumps(list(map(str, container.gpus))),
    }
    _write(container, out, ["compose.yaml"], values)


def _host_bytes(bundle: Bundle) -> int:
    """The host memory of the tables. For a tiered one, that is only its cache."""
    tables = bundle.manifest.tables
    configs = read_table_configs(bundle.folder / CONFIG, bundle.manifest.model)
    return sum(_native.shape_table(c, t.rows).bytes for c, t in zip(configs, tables, strict=True))


def _disk_bytes(bundle: Bundle) -> int:
    """Room for the tables' files, for logs that are being compacted, and for RocksDB."""
    rows = sum(table.rows * (8 + 4 * table.width) for table in bundle.manifest.tables)
    return rows * (6 if "persistent_db" in bundle.stores else 4)


def write_kubernetes(
    container: Container,
    out: Path,
    image: str | None,
    max_replicas: int,
    queue_ms: float,
    own_volumes: bool = False,
) -> None:
    bundle = container.bundle
    if own_volumes:
        check_can_own_a_copy(bundle.folder)
    values: dict[str, object] = {
        "image": json.dumps(image or f"{container.name}:latest"),
        "gpu_count": len(container.gpus),
        "gibibytes": _SPARE_GIBIBYTES + math.ceil(_host_bytes(bundle) / 2**30),
        "disk_gibibytes": _SPARE_GIBIBYTES + math.ceil(_disk_bytes(bundle) / 2**30),
        "own": own_volumes,
        "shared": not own_volumes,
        "kind": "StatefulSet" if own_volumes else "Deployment",
        # On a shared volume, the pods write Kafka's messages to the bundle's logs.
        "bundle_is_read_only": json.dumps(own_volumes),
        # Only Kafka can tell a pod with its own copy how far behind that is.
        "awaited_metric": "hotrow_kafka_lag_messages" if own_volumes else "nv_inference_count",
        # A StatefulSet stops a pod before it starts the new one, so another must be serving.
        "min_replicas": min(2 if own_volumes else 1, max_replicas),
        "max_replicas": max_replicas,
        "queue_microseconds": round(queue_ms * 1000),
    }
    _write(container, out, ["kubernetes.yaml", "prometheus-adapter.yaml"], values)
