"""The consumer of Channels' chat tutorial, on the layer that $LAYER names."""

import json
import os

import django
from channels.generic.websocket import AsyncWebsocketConsumer
from django.conf import settings

CONFIG = {"hosts": [f"unix://{os.environ['REDIS']}"]} if "redis" in os.environ["LAYER"] else {}
settings.configure(CHANNEL_LAYERS={"default": {"BACKEND": os.environ["LAYER"], "CONFIG": CONFIG}})
django.setup()


class Chat(AsyncWebsocketConsumer):
    async def connect(self):
        await self.channel_layer.group_add("room", self.channel_name)
        await self.accept()

    async def disconnect(self, code):
        await self.channel_layer.group_discard("room", self.channel_name)

    async def receive(self, text_data):
        await self.channel_layer.group_send("room", {"type": "chat.message", "message": text_data})

    async def chat_message(self, event):
        await self.send(text_data=json.dumps({"message": event["message"]}))


chat = Chat.as_asgi()


async def app(scope, receive, send):
    if scope["type"] == "websocket":
        await chat(scope, receive, send)
    elif scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})
