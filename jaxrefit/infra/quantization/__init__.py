"""Quantized weights, and quantized products."""
