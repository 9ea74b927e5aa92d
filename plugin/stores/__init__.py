"""The store process, which holds the Redis, RocksDB and Kafka clients, and its supervision."""
