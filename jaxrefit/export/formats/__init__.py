"""Weights in the files that other programs read: vLLM, slime and transformers."""
