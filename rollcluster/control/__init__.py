"""The control API: who may use it, what it reports, its metrics and its dashboard."""
