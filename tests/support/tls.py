import base64
import hashlib
import ssl
import subprocess


def make_certificate(directory, name="localhost"):
    """Write cert.pem and key.pem, add to all.pem, and return a context that trusts only it."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
        f"-subj /CN={name}/O={len(list(directory.glob('all.pem')))} "
        f"-addext subjectAltName=DNS:{name},IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    with open(directory / "all.pem", "a") as bundle:
        bundle.write((directory / "cert.pem").read_text())
    return ssl.create_default_context(cafile=directory / "cert.pem")


def key_fingerprint(directory):
    """That of cert.pem, in the form in which Chromium can be told to trust it."""
    command = ["openssl", "pkey", "-in", "key.pem", "-pubout", "-outform", "der"]
    key = subprocess.run(command, cwd=directory, check=True, capture_output=True).stdout
    return base64.b64encode(hashlib.sha256(key).digest()).decode()
