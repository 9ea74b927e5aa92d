"""The reference ranker: a transformer over the user's history, to which each candidate attends."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hotrow.benchmarks.models.export import export_by_row
from hotrow.bundle.signature import Arrays

WIDTH, HISTORY, HEADS = 64, 200, 4
SHARED = ("user", "history")


class ReferenceRanker(nn.Module):
    def __init__(self, ids: int = 1_000_000) -> None:
        super().__init__()
        self.ids = ids
        self.users, self.items = nn.Embedding(ids, WIDTH), nn.Embedding(ids, WIDTH)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, HEADS, 256, 0.0, batch_first=True)
        self.top = nn.Sequential(
            *(nn.Linear(4 * WIDTH, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU()),
            nn.Linear(256, 1),
        )
        # These weights are large enough that another user or history changes the scores.
        for layer in list(self.top)[::2]:
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        self.eval()

    def _score(self, user: Tensor, item: Tensor, attended: Tensor) -> Tensor:
        return torch.sigmoid(self.top(torch.cat([user, item, attended, attended * item], -1)))

    def forward(self, user: Tensor, history: Tensor, item: Tensor) -> Tensor:
        """Row by row, as the model is trained."""
        states, query = self.encoder(self.items(history)), self.items(item)
        weights = torch.softmax(query.unsqueeze(1) @ states.transpose(1, 2) / WIDTH**0.5, -1)
        return self._score(self.users(user), query, (weights @ states).squeeze(1))

    def by_hand(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The same model for [users, candidates], rewritten to run the user side once."""
        states, query = (
            self.encoder(self.items(inputs["history"]))[:, None],
            self.items(inputs["item"]),
        )
        attended = functional.scaled_dot_product_attention(query[:, None], states, states)[:, 0]
        user = self.users(inputs["user"])[:, None].expand_as(query)
        return self._score(user, query, attended).float()

    def request(self, random: np.random.Generator, candidates: int) -> Arrays:
        shapes = {"user": (1,), "history": (1, HISTORY), "item": (candidates,)}
        return {name: random.integers(self.ids, size=shape) for name, shape in shapes.items()}

    def export(self, path: Path) -> None:
        example = repeated(self.request(np.random.default_rng(0), 3))
        export_by_row(self, example, path)


def repeated(request: Arrays) -> Arrays:
    """Return the request as the model takes it row by row."""
    rows = len(request["item"])
    return {name: a.repeat(rows, 0) if name in SHARED else a for name, a in request.items()}
