"""Task services: named pools of workers that answer calls, which the master brokers."""
