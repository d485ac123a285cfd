"""rollcluster run mirror:app

Each worker keeps its own compiled form of a shared store, whole again after every reload.
"""

import re

from flask import Flask, request

from rollcluster import cache_sync

app = Flask(__name__)
rules = cache_sync.store("rules")
rules.add("digits", r"\d+")  # unlike `save`, a reload does not undo later edits
compiled = {}


@rules.on_change(existing=True)
def mirror(change):
    if change.command == "saveCommand":
        compiled[change.id] = re.compile(change.data)
    elif change.command == "deleteCommand":
        compiled.pop(change.id, None)
    else:  # resetCommand: changes were missed, and all entries follow
        compiled.clear()


@app.get("/")
def matching_rules():
    return sorted(name for name, rule in compiled.copy().items() if rule.search(request.args["q"]))
