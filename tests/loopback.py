"""Keeps Ray on this machine. Import it before Ray.

By default Ray listens on the outward address, reports usage, and asks cloud metadata addresses
where it runs; it skips the last if ~/ray_bootstrap_config.yaml exists.
"""

import os
import tempfile
from pathlib import Path

_home = tempfile.TemporaryDirectory(prefix="rayvec-home-")
Path(_home.name, "ray_bootstrap_config.yaml").write_text("{}\n")
os.environ.update(
    HOME=_home.name,
    AWS_EC2_METADATA_DISABLED="true",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
)
