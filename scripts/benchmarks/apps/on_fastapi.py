from bodies import BODIES
from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse

asgi = FastAPI()


@asgi.get("/")
@asgi.get("/large")
async def page(request: Request):
    return PlainTextResponse(BODIES[request.scope["path"]])
