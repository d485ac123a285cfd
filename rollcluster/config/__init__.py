"""Turns keywords, flags, variables and files into `Settings`."""
