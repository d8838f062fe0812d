"""Runs a command while a PostgreSQL server is up, with its URL in WS_TEST_POSTGRES."""

import os
import subprocess
import sys

from support.postgres import Postgres

if __name__ == "__main__":
    with Postgres() as server:
        status = subprocess.call(sys.argv[1:], env=os.environ | {"WS_TEST_POSTGRES": server.url()})
    sys.exit(status)
