"""The benchmark's peer: a minimal stateless server on the official Python SDK. Usage: baseline.py PORT"""

import subprocess
import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("baseline", log_level="WARNING")


# The SDK runs this in a thread: as quick as an asyncio subprocess for one call, and quicker for many at once.
@server.tool(structured_output=False)
def run(command: str) -> str:
    done = subprocess.run(["bash", "-c", command], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return f"{(done.stdout + done.stderr).decode(errors='replace')}exit code {done.returncode}"


# Async, because a small read costs less than the hop to a thread.
@server.tool(structured_output=False)
async def read(path: str) -> str:
    return Path(path).read_text()


server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]), stateless_http=True, json_response=True)
