"""A publisher and its subscribers, over an object store."""
