"""A reference GRPO loop on jaxrefit's public API, written to be read and copied.

Start at `trainer.py` and `rollout.py`: they hold both ends of the refit. The modules import each
other relatively, so the directory works under any name. It needs the `recipes` extra.
"""
