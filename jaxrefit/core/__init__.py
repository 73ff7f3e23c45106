"""Paths, bit views, the digest, sharding and errors: what every other package stands on."""
