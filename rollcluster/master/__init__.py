"""The master: owns the listeners, the pools and the cache's order, and never runs app code."""
