"""HPS's PyTorch layer. Its operator is opaque to torch.compile, which keeps it in the graph."""

import os

import torch

from hotrow.plugin.layers.shared import check_width, shared_hps


@torch.library.custom_op("hps_torch::hps_embedding_lookup", mutates_args=())
def _lookup(
    keys: torch.Tensor, ps_config_file: str, model_name: str, table_id: int, emb_vec_size: int
) -> torch.Tensor:
    rows = shared_hps(ps_config_file).lookup(keys.contiguous(), model_name, table_id)
    return torch.as_tensor(check_width(rows, emb_vec_size, model_name, table_id))


@_lookup.register_fake
def _shape_of_lookup(
    keys: torch.Tensor, ps_config_file: str, model_name: str, table_id: int, emb_vec_size: int
) -> torch.Tensor:
    return keys.new_empty((*keys.shape, emb_vec_size), dtype=torch.float32)


class LookupLayer(torch.nn.Module):
    """Integer keys [...] give float32 rows [..., emb_vec_size], on the keys' device and stream."""

    def __init__(
        self,
        ps_config_file: str | os.PathLike[str],
        model_name: str,
        table_id: int,
        emb_vec_size: int,
    ) -> None:
        super().__init__()
        self.ps_config_file, self.model_name = os.fspath(ps_config_file), model_name
        self.table_id, self.emb_vec_size = table_id, emb_vec_size

    def forward(self, keys: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = torch.ops.hps_torch.hps_embedding_lookup(
            keys, self.ps_config_file, self.model_name, self.table_id, self.emb_vec_size
        )
        return rows
