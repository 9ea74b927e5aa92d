from collections.abc import Sequence

from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import Arrays
from hotrow.plugin._native import HostTable, TableConfig

class InputEncoder:
    def __init__(self, description: str, /) -> None: ...
    def encode(self, inputs: Arrays, /) -> Arrays: ...

class Executor:
    def __init__(
        self,
        program: str,
        graph: bytes,
        weights: bytes,
        prepared_folder: str,
        tables: Sequence[tuple[TableConfig, HostTable]],
        device: int,
        workers: int,
        reply_type: type[Outputs],
        /,
    ) -> None: ...
    def run(self, requests: Sequence[object], /) -> list[Outputs] | None: ...
