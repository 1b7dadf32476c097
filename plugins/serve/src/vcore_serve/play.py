"""Relays a game between a page and the worker that runs it.

The page sends a `Start`, then the picture's bytes if it has one, and from then on each `Move`. It receives the
messages of `vcore_serve.game` as they are.
"""

import asyncio
from contextlib import suppress
from multiprocessing.connection import Connection

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from vcore.errors import VcoreError
from vcore.options import Options
from vcore_serve.errors import Refusal
from vcore_serve.game import PATIENCE, STOP, is_playable, note, parsed
from vcore_serve.service import Service

_MOST_BYTES_A_MOVE, _POLL_SECONDS = 1024, 0.1


class Start(Options):
    model: str | None = None
    seed: int | None = None
    has_image: bool = False


async def _received(socket: WebSocket, seconds: float | None = None) -> bytes:
    message = await asyncio.wait_for(socket.receive(), seconds)
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    return message.get("bytes") or (message.get("text") or "").encode()


def _read(connection: Connection) -> bytes | None:
    return connection.recv_bytes() if connection.poll(_POLL_SECONDS) else None


async def _relay(socket: WebSocket, connection: Connection, opening: list[bytes], service: Service) -> None:
    """Nothing is queued here. The worker takes nothing until it has finished its job and said so."""
    is_ready, sending = False, asyncio.Lock()

    async def tell(*messages: bytes) -> None:
        async with sending:
            for message in messages:
                await asyncio.to_thread(connection.send_bytes, message)

    async def moves() -> None:
        with suppress(WebSocketDisconnect, OSError):
            while len(move := await _received(socket)) <= _MOST_BYTES_A_MOVE:
                await tell(*[move] * is_ready)

    listening = asyncio.create_task(moves())
    try:
        while not listening.done() and (is_ready or not service.draining):
            message = await asyncio.to_thread(_read, connection)
            if message and not is_ready:
                await tell(*opening)
                is_ready = True
            elif message:
                await asyncio.wait_for(socket.send_bytes(message), PATIENCE)
                if message.startswith(b'J{"end"'):
                    return
            if service.draining and is_ready:
                with suppress(OSError):
                    await tell(STOP)
    finally:
        listening.cancel()


async def _play(socket: WebSocket, service: Service, playing: asyncio.Lock) -> None:
    start = parsed(Start, await _received(socket, PATIENCE))
    if not is_playable((model := service.model(start.model)).pipe):
        raise VcoreError(f"{model.name} is not a game")
    image = await _received(socket, PATIENCE) if start.has_image else b""
    if len(image) > service.settings.max_upload:
        raise VcoreError(f"a picture may have {service.settings.max_upload.human_readable()} (--max-upload)")
    settings = {name: value for name, value in model.defaults.items() if name not in ("num_frames", "seconds")}
    opening = [note(**settings | start.model_dump(include={"seed"}, exclude_none=True))[1:], image]
    if playing.locked():
        raise VcoreError("someone else is playing. Try again later")
    async with playing:
        connection = await asyncio.to_thread(service.borrow, model.name, "vcore_serve.game:session")
        with connection, suppress(EOFError, ConnectionError):
            await _relay(socket, connection, opening, service)


def router(service: Service) -> APIRouter:
    routes, playing = APIRouter(), asyncio.Lock()

    @routes.websocket("/v1/play")
    async def play(socket: WebSocket) -> None:
        await socket.accept()
        with suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
            try:
                await _play(socket, service, playing)
            except (VcoreError, Refusal) as error:
                await socket.send_bytes(note(error=str(error)))
            await socket.close()

    return routes
