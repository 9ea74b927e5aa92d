"""Where tables live outside this process: Redis, RocksDB, Kafka and object stores."""
