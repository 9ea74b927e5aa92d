"""What a valid configuration says that hotrow does not act on."""

import difflib
from collections import defaultdict
from collections.abc import Iterator

from hotrow.hps_config.stores import Section

_REASONS = {
    "lookups need no pool of workspaces or threads": (
        "num_of_worker_buffer_in_pool num_of_refresher_buffer_in_pool thread_pool_size"
    ),
    "there is one cache, and it takes no lock": "use_hctr_cache_implementation",
    "lookups always run on the caller's stream": "use_context_stream",
    "tables share a launch without being merged": "fuse_embedding_table",
    "the dense model is not read from here": (
        "dense_file network_file maxnum_des_feature_per_sample label_dim slot_num mixed_precision"
    ),
    "a table's host memory is sized as it loads, and always shared between processes": (
        "allocation_rate shared_memory_size shared_memory_name shared_memory_auto_remove algorithm"
    ),
}
_NO_EFFECT = {key: reason for reason, keys in _REASONS.items() for key in keys.split()}


def _sections(section: Section, place: str) -> Iterator[tuple[str, Section]]:
    yield place, section
    for name, value in section:
        if isinstance(value, Section):
            yield from _sections(value, f"{place}{name}.")
        elif isinstance(value, list):
            for number, item in enumerate(value):
                if isinstance(item, Section):
                    yield from _sections(item, f"{place}{name}[{number}].")


def unknown_keys(config: Section) -> Iterator[str]:
    sections = list(_sections(config, ""))
    for place, section in sections:
        for key in section.model_extra or ():
            close = difflib.get_close_matches(key.lower(), type(section).model_fields, 1, 0.75)
            homes = [p for p, other in sections if key in type(other).model_fields]
            if homes:
                hint = f"; it belongs in {homes[0].rstrip('.') or 'the top level'}"
            else:
                hint = f"; did you mean {close[0]}?" if close else ""
            if key != "$schema":
                yield f"{place}{key} is unknown, and ignored{hint}"


def idle_keys(config: Section, also: dict[str, str]) -> Iterator[str]:
    """Each key that tunes an internal of HPS once, with the keys in `also` and their reasons."""
    reasons = dict(also)
    for _, section in _sections(config, ""):
        known = section.model_fields_set - set(section.model_extra or ())
        reasons |= {key: reason for key, reason in _NO_EFFECT.items() if key in known}
    by_reason = defaultdict(list)
    for key, reason in reasons.items():
        by_reason[reason].append(key)
    for reason, keys in by_reason.items():
        yield f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect: {reason}"
