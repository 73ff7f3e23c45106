"""Keeps the search for doctests from importing the modules that need Tunix."""

collect_ignore = ["cluster.py", "dist_rl.py", "fleet_rollout.py", "rollout.py"]
