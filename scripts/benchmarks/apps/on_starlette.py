from bodies import BODIES
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route


async def page(request):
    return PlainTextResponse(BODIES[request.scope["path"]])


asgi = Starlette(routes=[Route(path, page) for path in BODIES])
