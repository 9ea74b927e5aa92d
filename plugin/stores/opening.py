"""Deciding which tiers a table has, and whether each is filled from files or read in place."""

from pathlib import Path

from hotrow.hps_config.config import HpsConfig
from hotrow.plugin import _native
from hotrow.plugin.stores.bookmark import FOREIGN
from hotrow.plugin.stores.files import FileTier
from hotrow.plugin.stores.redis import RedisTier
from hotrow.plugin.stores.redis_cache import RedisCache
from hotrow.plugin.stores.redis_catalog import RedisCatalog
from hotrow.plugin.stores.redis_client import RedisClient
from hotrow.plugin.stores.redis_in_place import RedisInPlace
from hotrow.plugin.stores.rocksdb import RocksDb
from hotrow.plugin.stores.rocksdb_copies import RocksCopy, open_copy_in_place, open_copy_of_files
from hotrow.plugin.stores.source import TableSource
from hotrow.plugin.stores.tier import Tier
from hotrow.plugin.stores.tiered_table import TieredTable


def open_tiered_table(
    config: HpsConfig, table: _native.TableConfig, redis: RedisClient | None, rocks: RocksDb | None
) -> TieredTable:
    """This fills the databases where needed, which may take long."""
    source = TableSource.open(table)
    rocks_tier = _open_rocksdb(rocks, source) if rocks else None
    tiers: list[Tier] = [rocks_tier] if rocks_tier else []
    if redis is None:
        return TieredTable(source, tiers)

    redis_tier = _open_redis(config, RedisCatalog(redis, table), source, rocks_tier)
    is_cache = isinstance(redis_tier, RedisCache)
    if is_cache and source.files and not rocks_tier:
        file_tier = FileTier(source.files)
        file_tier.build_index()
        tiers.append(file_tier)
    # The rows of one version's files must not be mixed into data that all versions read.
    may_promote = is_cache or (rocks_tier is not None and rocks_tier.bookmark.content == FOREIGN)
    promotes = may_promote and config.volatile_db.cache_missed_embeddings
    return TieredTable(source, [redis_tier, *tiers], redis_tier.promote if promotes else None)


def _open_rocksdb(rocks: RocksDb, source: TableSource) -> RocksCopy:
    settings = rocks.settings
    if source.files and settings.initialize_after_startup and not settings.read_only:
        return open_copy_of_files(rocks, source, source.files)
    return open_copy_in_place(rocks, source)


def _open_redis(
    config: HpsConfig, catalog: RedisCatalog, source: TableSource, rocks: RocksCopy | None
) -> RedisTier:
    settings, files = config.volatile_db, source.files
    if files and settings.initialize_after_startup:
        return RedisCache(catalog, source, files.content, settings.initial_cache_rate)

    # Redis is not filled, but it is still a cache if it is known which files its rows come from.
    hps_copy = catalog.hps_copy()
    if hps_copy.content != FOREIGN or not any(each.size for each in hps_copy.inspect()):
        below = rocks.bookmark if rocks else None
        if below and below.content != FOREIGN and below.follows(source.log_position):
            return RedisCache(catalog, source, below.content, share=0)
        if files and any(copy.content == files.content for copy in catalog.copies()):
            return RedisCache(catalog, source, files.content, share=0)

    model = config.model_named(source.config.model, Path(source.config.path))
    return RedisInPlace(
        catalog,
        source,
        has_lower_tier=rocks is not None,
        others_may_delete=model.refresh_interval > 0,
    )
