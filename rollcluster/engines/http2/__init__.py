"""HTTP/2, on zttp. The modules in here are imported only with the `http2` setting."""

HTTP2_PREFACE = b"PRI"  # enough of it to tell it from any method
