"""The settings, the limits and the cache folder."""
