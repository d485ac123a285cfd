"""The cache. Each process reads its own replica; the master's relay orders all changes."""
