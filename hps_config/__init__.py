"""On-disk formats: the HPS JSON, key/vector tables and bundles."""
