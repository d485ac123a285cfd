BODIES = {"/": b"Hello, world", "/large": b"x" * 10**6}
