"""Keeps the search for doctests from importing the modules that need vLLM or torch."""

collect_ignore = ["digest.py", "engine.py", "hooks.py", "host_copy.py", "loader.py", "sharing.py"]
