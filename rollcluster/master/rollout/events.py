from rollcluster.wire.messages import Failure

__all__ = ["Failure"]
