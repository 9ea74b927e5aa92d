"""The messages on the store's socket. plugin/core/tiers/store_connection.cpp describes them."""

import struct

REQUEST = struct.Struct("<QQII")
"""The number of keys, the minimum version, the width, and the length of the tag that follows."""
REPLY = struct.Struct("<QQI")
"""The lineage of the table's log, the rows' version, and the length of the error that follows."""
HEALTH_CHECK = REQUEST.pack(0, 0, 0, 0)
STUCK = "a lookup in the store has not finished for much longer than store_timeout_ms"
"""The reply to a health check when the store has to be replaced."""
