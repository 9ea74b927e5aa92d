"""Whether this is `make test-long`, which also runs the tests that are marked `slow`."""

import os

IS_LONG_RUN = "HOTROW_TEST_LONG" in os.environ
