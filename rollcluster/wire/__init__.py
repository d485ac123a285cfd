"""Messages between the cluster's processes, and the channels that carry them."""

# A release may bring its own rollcluster, so raise this with any change to a message.
VERSION = 3
WRONG_VERSION = 78  # the exit code of a template that cannot speak to its master; never changes
