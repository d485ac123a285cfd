"""The control API's own HTTP server gives a handler the whole body, or refuses the request."""

import asyncio
from contextlib import closing

import pytest

from rollcluster.control.http import Response, converse

POST = b"POST / HTTP/1.1\r\nHost: x\r\n"


async def echo(request):
    return Response(await request.body())


async def exchange(request):
    async def serve(reader, writer):
        await converse(echo, reader, writer)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        with closing(writer):
            writer.write(request)
            writer.write_eof()
            return await reader.read()


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 5\r\n\r\nhello",
        b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n",
        b"Connection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 5\r\n\r\nhello",
    ],
    ids=["plain", "chunked", "with an offer to upgrade"],
)
def test_a_body_arrives_whole(rest):
    answer = asyncio.run(exchange(POST + rest))
    assert answer.startswith(b"HTTP/1.1 200")
    assert answer.endswith(b"\r\n\r\nhello")


@pytest.mark.parametrize(
    "sent", [b"nonsense\r\n\r\n", POST + b"Cookie: " + b"x" * 100_000], ids=["bad", "endless"]
)
def test_a_bad_head_gets_400(sent):
    assert asyncio.run(exchange(sent)).startswith(b"HTTP/1.1 400")
