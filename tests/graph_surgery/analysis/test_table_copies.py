import numpy as np
import pytest

from hotrow.bundle.bundle import Bundle
from hotrow.graph_surgery.analysis.table_copies import tables_copied_into_graph
from support.graphs import assert_scores_as, save_model, to_bundle, weights

TABLE = weights(3000, 8)
FOLDED = "(int64[N] k) => (float[N, M] y) { e = Gather(t, k) y = MatMul(e, w) }"
TIED = "(int64[N] k) => (float[N, M] y) { e = Gather(t, k) y = Gemm<transB = 1>(e, t) }"


def copies(source, **options):
    return tables_copied_into_graph(Bundle.open(to_bundle(source, **options)[0]))


@pytest.mark.parametrize(
    "rows",
    [TABLE, TABLE[1:], TABLE[2500:], TABLE / np.linalg.norm(TABLE, axis=1, keepdims=True)],
    ids=["whole", "without padding", "a part", "normalised"],
)
def test_a_copy_that_the_exporter_folded(tmp_path, rows):
    found = copies(save_model(tmp_path, FOLDED, t=TABLE, w=rows.T))
    assert found == {"t": "the constant 'w', a weight of MatMul"}


def test_another_weight_of_the_same_shape_is_no_copy(tmp_path):
    assert not copies(save_model(tmp_path, FOLDED, t=TABLE, w=weights(3000, 8, seed=1).T))


@pytest.mark.parametrize("text", [FOLDED, TIED], ids=["folded", "tied"])
def test_a_lookup_can_replace_the_copy(tmp_path, text):
    source = save_model(tmp_path, text, t=TABLE, w=TABLE.T)
    assert list(copies(source)) == ["t"]
    assert not copies(source, table_copies=False)
    assert_scores_as(source, tmp_path / "bundle", {"k": np.array([5, -1, 2000])})
