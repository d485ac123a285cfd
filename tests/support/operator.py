"""A throwaway NATS operator, with one account and one user."""

import base64
import json
import os
import time

import nkeys

UNLIMITED = {"subs": -1, "data": -1, "payload": -1}
JETSTREAM = {"conn": -1, "mem_storage": -1, "disk_storage": -1, "streams": -1, "consumer": -1}


def make_operator():
    """The server's configuration, and the text of the user's `.creds` file."""
    operator, user = _key(nkeys.PREFIX_BYTE_OPERATOR), _key(nkeys.PREFIX_BYTE_USER)
    system, account = _key(nkeys.PREFIX_BYTE_ACCOUNT), _key(nkeys.PREFIX_BYTE_ACCOUNT)
    limits = UNLIMITED | JETSTREAM | {"wildcards": True}
    configuration = {
        "operator": _jwt(operator, operator, type="operator"),
        "system_account": _id(system),
        "resolver": "MEMORY",
        "resolver_preload": {
            _id(system): _jwt(operator, system, type="account"),
            _id(account): _jwt(operator, account, type="account", limits=limits),
        },
    }
    blocks = {
        "NATS USER JWT": _jwt(account, user, type="user", **UNLIMITED),
        "USER NKEY SEED": user.seed.decode(),
    }
    credentials = "".join(
        f"-----BEGIN {name}-----\n{text}\n------END {name}------\n\n"
        for name, text in blocks.items()
    )
    return json.dumps(configuration, indent=2), credentials


def _key(kind):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), kind))


def _id(key):
    return key.public_key.decode()


def _jwt(issuer, subject, **claims):
    head = {"typ": "JWT", "alg": "ed25519-nkey"}
    body = {
        "iat": int(time.time()),
        "iss": _id(issuer),
        "sub": _id(subject),
        "nats": {**claims, "version": 2},
    }
    signed = b".".join(_base64(json.dumps(part).encode()) for part in (head, body))
    return (signed + b"." + _base64(issuer.sign(signed))).decode()


def _base64(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")
