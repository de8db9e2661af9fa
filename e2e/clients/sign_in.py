"""Goes from a bare URL to a tool call with the Python SDK's own OAuth client.

It prints "OPEN url" for the person's browser. Usage: sign_in.py MCP_URL
"""

import asyncio
import sys

import httpx2
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client


async def open_url(url: str) -> None:
    print(f"OPEN {url}")


async def main(url: str) -> None:
    async with (
        httpx2.AsyncClient(auth=BrowserAuth("Python SDK", open_url=open_url), timeout=60, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http)) as client,
    ):
        result = await client.call_tool("devbox_exec", {"command": "echo signed in"})
        assert result.structured_content["stdout"] == "signed in\n", result


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
