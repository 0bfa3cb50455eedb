"""Ranks on a Ray cluster, and its stale placement groups. Ray itself is imported only when it is needed."""
