import numpy as np

from hotrow.features.encoding.roles import SchemaOverrides
from hotrow.training.checkpoint import Checkpoints


def test_version_1_of_a_checkpoint(fixtures):
    checkpoints, table = Checkpoints(fixtures / "checkpoint_v1"), np.zeros((3, 2), np.float32)
    place = checkpoints.position(checkpoints.latest)
    assert (place.steps, place.epoch_rows, place.epochs[0].validation_loss) == (7, 320, 0.6)
    checkpoints.load(checkpoints.latest, {"table": table})
    assert table.tolist() == [[0, 1], [2, 3], [4, 5]]


def test_version_1_of_a_schema(fixtures):
    choices = SchemaOverrides.read_toml(fixtures / "schema_v1.toml")
    assert (choices.label, choices.columns["zip"].role) == ("rating>=4", "id")
    assert choices.columns["history"].length == 50
