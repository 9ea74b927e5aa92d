"""The stored formats: the manifest, the signature, trust, table files and deltas."""
