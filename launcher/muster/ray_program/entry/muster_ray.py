"""The way into muster from the job's interpreter, which need not have it installed.

Run, this keeps Ray up on a node. Imported, it is the hook that Ray calls in `ray.init()`.
"""

import os
import sys
from typing import Any

_ROOT = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))


def hook(runtime_env: dict[str, Any] | None) -> dict[str, Any]:
    sys.path.append(_ROOT)
    from muster.ray_program import hook as ours

    sys.path.pop()
    return ours.hook(runtime_env)


if __name__ == "__main__":
    sys.path.append(_ROOT)
    from muster.ray_program import cluster_node

    cluster_node.main()
