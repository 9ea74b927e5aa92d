"""`hotrow deploy`."""

from pathlib import Path
from typing import Annotated

import typer

from hotrow.commands.options import BundleArgument, Runtime, TrustEngine, TrustStores
from hotrow.commands.serve_options import Gpus, parse_gpus

app = typer.Typer(help="Write what a platform needs to serve a bundle.", no_args_is_help=True)

Out = Annotated[Path, typer.Option(help="The folder to write.")]
TritonImage = Annotated[str, typer.Option(help="NVIDIA's image to build on; 26.06 or later.")]
Source = Annotated[
    Path | None, typer.Option(help="hotrow's source; by default, where it was installed from.")
]
_TRITON_IMAGE = "nvcr.io/nvidia/tritonserver:26.12-py3"


@app.command()
def docker(
    bundle: BundleArgument,
    out: Out = Path("build/docker"),
    gpus: Gpus = None,
    triton_image: TritonImage = _TRITON_IMAGE,
    source: Source = None,
    trust_stores: TrustStores = False,
) -> None:
    """Write a Dockerfile and a compose file."""
    from hotrow.pipelines.deploy import plan_container
    from hotrow.serving.deploy.container import write_docker

    container = plan_container(bundle, parse_gpus(gpus), triton_image, source, trust_stores)
    write_docker(container, out)
    print(f"wrote {out}; in it, run: docker compose up --build")


@app.command()
def kubernetes(
    bundle: BundleArgument,
    out: Out = Path("build/kubernetes"),
    gpus: Gpus = None,
    image: Annotated[
        str | None, typer.Option(help="The name under which you will push the image.")
    ] = None,
    max_replicas: Annotated[int, typer.Option(min=1, max=10_000, help="The most pods.")] = 4,
    queue_ms: Annotated[
        float, typer.Option(min=0.001, max=60_000, help="Add pods above this mean queue time.")
    ] = 2,
    own_volumes: Annotated[
        bool,
        typer.Option("--own-volumes", help="Give each pod a copy of the bundle, fed by Kafka."),
    ] = False,
    triton_image: TritonImage = _TRITON_IMAGE,
    source: Source = None,
    trust_stores: TrustStores = False,
) -> None:
    """Write a Dockerfile, and manifests with probes and autoscaling on queue time."""
    from hotrow.pipelines.deploy import plan_container
    from hotrow.serving.deploy.container import write_kubernetes

    container = plan_container(bundle, parse_gpus(gpus), triton_image, source, trust_stores)
    write_kubernetes(container, out, image, max_replicas, queue_ms, own_volumes)
    print(f"wrote {out}; {out / 'kubernetes.yaml'} starts with the steps to take")


@app.command()
def monitoring(out: Out = Path("build/monitoring")) -> None:
    """Write a Grafana dashboard, and alert rules for Prometheus."""
    from hotrow.serving.deploy.monitoring import ALERTS, DASHBOARD, write_monitoring

    write_monitoring(out)
    print(f"wrote {out / DASHBOARD} and {out / ALERTS}")


@app.command()
def sagemaker(
    bundle: BundleArgument,
    out: Out = Path("build/sagemaker"),
    gpus: Gpus = None,
    runtime: Runtime = "auto",
    trust_engine: TrustEngine = False,
) -> None:
    """Write a model.tar.gz that includes this Python environment, and a script for its endpoint."""
    from hotrow.pipelines.deploy import pack_for_sagemaker
    from hotrow.serving.deploy.sagemaker import SCRIPT

    pack_for_sagemaker(bundle, out, runtime, parse_gpus(gpus), trust_engine)
    print(f"wrote {out}; next, run: python {out / SCRIPT} create --help")
