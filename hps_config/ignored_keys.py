"""Warnings about the keys of a valid configuration that hotrow does not act on."""

import difflib
from collections import defaultdict
from collections.abc import Iterator

from hotrow.hps_config.fields import Section

_KEYS_BY_REASON = {
    "lookups need no pool of workspaces or threads": (
        "num_of_worker_buffer_in_pool",
        "num_of_refresher_buffer_in_pool",
        "thread_pool_size",
    ),
    "there is one cache, and it takes no lock": ("use_hctr_cache_implementation",),
    "lookups always run on the caller's stream": ("use_context_stream",),
    "tables share a launch without being merged": ("fuse_embedding_table",),
    "the dense model is not read from here": (
        "dense_file",
        "network_file",
        "maxnum_des_feature_per_sample",
        "label_dim",
        "slot_num",
        "mixed_precision",
    ),
    "a table's host memory is sized as it loads, and always shared between processes": (
        "allocation_rate",
        "shared_memory_size",
        "shared_memory_name",
        "shared_memory_auto_remove",
        "algorithm",
    ),
}
_REASON_BY_KEY = {key: reason for reason, keys in _KEYS_BY_REASON.items() for key in keys}


def _walk_sections(section: Section, prefix: str = "") -> Iterator[tuple[str, Section]]:
    """Yield this section and all below it, each with the prefix of its keys, like `models[0].`."""
    yield prefix, section
    for name, value in section:
        if isinstance(value, Section):
            yield from _walk_sections(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            for number, item in enumerate(value):
                if isinstance(item, Section):
                    yield from _walk_sections(item, f"{prefix}{name}[{number}].")


def _hint(key: str, section: Section, config: Section) -> str:
    for prefix, other in _walk_sections(config):
        if key in type(other).model_fields:
            return f"; it belongs in {prefix.rstrip('.') or 'the top level'}"
    similar = difflib.get_close_matches(key.lower(), type(section).model_fields, n=1, cutoff=0.75)
    return f"; did you mean {similar[0]}?" if similar else ""


def unknown_keys(config: Section) -> Iterator[str]:
    for prefix, section in _walk_sections(config):
        for key in section.model_extra or ():
            if key != "$schema":
                yield f"{prefix}{key} is unknown, and ignored{_hint(key, section, config)}"


def ineffective_keys(config: Section, other_reasons: dict[str, str]) -> Iterator[str]:
    """Yield one message for each reason why keys that are set have no effect.

    `other_reasons` adds the keys whose effect depends on the rest of the configuration.
    """
    reasons = dict(other_reasons)
    for _, section in _walk_sections(config):
        known = section.model_fields_set - set(section.model_extra or ())
        reasons |= {key: reason for key, reason in _REASON_BY_KEY.items() if key in known}
    by_reason = defaultdict(list)
    for key, reason in reasons.items():
        by_reason[reason].append(key)
    for reason, keys in by_reason.items():
        yield f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect: {reason}"
