"""`hotrow deploy`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hotrow.bundle.trust import granted
from hotrow.commands.options import BundleArgument, Runtime, TrustEngine, TrustStores
from hotrow.commands.serve_options import Gpus, parse_gpus
from hotrow.common.errors import HotrowError

if TYPE_CHECKING:
    from hotrow.serving.deploy.container import Container

app = typer.Typer(help="Write what a platform needs to serve a bundle.", no_args_is_help=True)

Out = Annotated[Path, typer.Option(help="The folder to write.")]
TritonImage = Annotated[str, typer.Option(help="NVIDIA's image to build on; 24.11 or later.")]
Source = Annotated[
    Path | None, typer.Option(help="hotrow's source; by default, where it was installed from.")
]
_TRITON_IMAGE = "nvcr.io/nvidia/tritonserver:25.09-py3"


def _container(
    bundle: Path, gpus: str | None, image: str, source: Path | None, trust_stores: bool
) -> "Container":
    from hotrow.bundle.bundle import Bundle
    from hotrow.serving.deploy.container import Container, find_source

    if image.split() != [image]:
        raise HotrowError(f"--triton-image: found {image!r}, expected a name like {_TRITON_IMAGE}")
    opened = Bundle.open(bundle, granted(stores=trust_stores))
    opened.check_stores_allowed()
    chosen = parse_gpus(gpus) or opened.config.deployed_device_list
    return Container(opened, chosen, image, find_source(source))


@app.command()
def docker(
    bundle: BundleArgument,
    out: Out = Path("build/docker"),
    gpus: Gpus = None,
    triton_image: TritonImage = _TRITON_IMAGE,
    source: Source = None,
    trust_stores: TrustStores = False,
) -> None:
    """A Dockerfile and a compose file."""
    from hotrow.serving.deploy.container import write_docker

    write_docker(_container(bundle, gpus, triton_image, source, trust_stores), out)
    print(f"wrote {out}; in it, run: docker compose up --build")


@app.command()
def kubernetes(
    bundle: BundleArgument,
    out: Out = Path("build/kubernetes"),
    gpus: Gpus = None,
    image: Annotated[
        str | None, typer.Option(help="The name under which you will push the image.")
    ] = None,
    max_replicas: Annotated[int, typer.Option(min=1, max=10_000)] = 4,
    queue_ms: Annotated[
        float, typer.Option(min=0.001, max=60_000, help="Add pods above this mean queue time.")
    ] = 2,
    triton_image: TritonImage = _TRITON_IMAGE,
    source: Source = None,
    trust_stores: TrustStores = False,
) -> None:
    """A Dockerfile, and manifests with probes and autoscaling on queue time."""
    from hotrow.serving.deploy.container import write_kubernetes

    container = _container(bundle, gpus, triton_image, source, trust_stores)
    write_kubernetes(container, out, image, max_replicas, queue_ms)
    print(f"wrote {out}; {out / 'kubernetes.yaml'} starts with the steps to take")


@app.command()
def sagemaker(
    bundle: BundleArgument,
    out: Out = Path("build/sagemaker"),
    gpus: Gpus = None,
    runtime: Runtime = "auto",
    trust_engine: TrustEngine = False,
) -> None:
    """A model.tar.gz with this Python environment packed, and a script for its endpoint."""
    from hotrow.bundle.bundle import Bundle
    from hotrow.pipelines.serving import serve_overrides
    from hotrow.serving.deploy.sagemaker import SCRIPT, write_sagemaker

    # A store is refused there whatever the trust, with the reason.
    opened = Bundle.open(bundle, granted(engine=trust_engine, stores=True))
    write_sagemaker(opened, serve_overrides(runtime, parse_gpus(gpus)), out)
    print(f"wrote {out}; next, run: python {out / SCRIPT} create --help")
