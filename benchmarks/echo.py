"""The limit that the service is measured against: aiohttp on uvloop, and nothing else."""

import sys

import uvloop
from aiohttp import web


async def echo(request):
    return web.Response(body=await request.read(), content_type="application/json")


if __name__ == "__main__":
    app = web.Application()
    app.router.add_route("*", "/v1/claims", echo)
    loop = uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, loop=loop)
