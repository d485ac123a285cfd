"""python starlette_app.py"""

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import rollcluster
from rollcluster import cache_sync, worker

GREETING = "Edit me, then reload."


async def home(request):
    return JSONResponse({"text": GREETING, "worker": worker.id, "generation": worker.generation})


async def item(request):
    id = request.path_params["id"]
    if request.method == "PUT":
        cache_sync.save(id, await request.json())
    return JSONResponse(cache_sync.get(id))


def create_app():
    return Starlette(routes=[Route("/", home), Route("/items/{id}", item, methods=["GET", "PUT"])])


if __name__ == "__main__":
    rollcluster.start(create_app)
