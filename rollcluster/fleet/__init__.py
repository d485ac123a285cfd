"""Many hosts: all that speaks to NATS. Only masters do, and one host needs none of it."""
