"""What Hugging Face model directories hold, and how. Nothing here imports JAX."""
