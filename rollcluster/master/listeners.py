"""What the master's other modules still import from here."""

from rollcluster.common.listening import listen, remove_own, set_permissions

__all__ = ["listen", "remove_own", "set_permissions"]
