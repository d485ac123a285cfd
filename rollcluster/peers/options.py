"""The old place of the rules for the peers' options."""

from rollcluster.config.options import RULES as RULES
from rollcluster.config.options import Ignored as Ignored
from rollcluster.config.options import Refused as Refused
