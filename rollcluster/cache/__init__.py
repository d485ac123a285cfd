"""The cache. The master makes all changes, and every process reads them in shared memory."""
