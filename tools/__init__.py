"""Scripts that write the API reference and the listing of the public surface."""
