from fastapi import FastAPI
from fastapi.responses import PlainTextResponse

asgi = FastAPI()


@asgi.get("/")
async def page():
    return PlainTextResponse("Hello, world")
