"""What a master runs, in a child for the trial, and then in its own place."""

import json
import os
import sys

from rollcluster.common.descriptors import open_fds
from rollcluster.master.restart.fallback import Fallback, read_whole

state_file, fds = int(sys.argv[1]), open_fds()
text = read_whole(state_file)
for fd in fds:
    os.set_inheritable(fd, False)

# It is found whatever the format, so that a trial can say that it cannot read the rest.
if (verdict_file := json.loads(text).get("verdict_file")) is not None:
    from rollcluster.master.restart.trial import run_trial

    os.write(verdict_file, run_trial(text))
else:
    fallback = Fallback(state_file, text, fds, sys.argv[2:])
    try:
        from rollcluster.master import main
        from rollcluster.master.resources import read_settings
        from rollcluster.master.restart.changes import last_settings
        from rollcluster.master.restart.state import read_state

        state = read_state(text)
        settings = last_settings(state) if fallback.reason else read_settings(state.launch)
    except Exception as error:
        fallback.try_again(error)
    del text
    main.take_over(state, settings, fallback)
