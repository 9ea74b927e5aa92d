"""Keeps a served TensorRT engine in step with its bundle's releases.

The other runtimes take new weights as they run. An engine holds its weights, so its model is loaded
again with another engine.
"""

import contextlib
import dataclasses
import logging

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.releases import read_releases
from hotrow.common.errors import HotrowError
from hotrow.serving.engine.build import build_engine_like
from hotrow.serving.engine.origin import read_trusted_engine
from hotrow.serving.engine.record import EngineRecord
from hotrow.serving.triton.repository.deployment import Deployment

logger = logging.getLogger(__name__)

_DIFFER_WITH_WEIGHTS = {"format_version", "bundle_id", "checksum"}


def _engine_like(served: EngineRecord, bundle: Bundle) -> EngineRecord:
    """A release brings its own engine, unless it came from a machine with another GPU or none."""
    with contextlib.suppress(HotrowError):
        found = read_trusted_engine(bundle)
        settings = [each.model_dump(exclude=_DIFFER_WITH_WEIGHTS) for each in (found, served)]
        if settings[0] == settings[1]:
            return found
    logger.info("%s: building an engine for its latest weights", bundle.folder)
    return build_engine_like(bundle, served)


def with_latest_weights(deployment: Deployment) -> Deployment:
    """A deployment may be loaded again long after it was planned."""
    if deployment.bundle is None:
        return deployment
    bundle, engine = deployment.bundle.with_latest_weights(), deployment.engine
    if engine:
        engine = _engine_like(engine, bundle)
    return dataclasses.replace(deployment, bundle=bundle, engine=engine)


def why_engine_is_outdated(deployment: Deployment) -> str:
    if not (deployment.engine and deployment.bundle):
        return ""
    try:
        latest = read_releases(deployment.bundle.folder).latest
    except (HotrowError, OSError):  # The model itself reports a damaged list of releases.
        return ""
    if latest.weights == deployment.bundle.weights:
        return ""
    return f"version {latest.version} has other weights than its engine"
