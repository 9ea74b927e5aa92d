"""What lies on disk: the manifest, the signature, trust, table files and deltas."""
