"""Reads the configuration of one model's tables, without opening them."""

from pathlib import Path

from hotrow.plugin import _native


def read_table_configs(config_path: Path, model: str) -> list[_native.TableConfig]:
    """They are in the order of their ids."""
    return [each for each in _native.read_config(str(config_path)) if each.model == model]
