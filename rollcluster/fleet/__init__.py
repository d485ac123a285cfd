"""Many hosts. Only masters speak to NATS, and only `fleet.member` and what it imports need it."""
