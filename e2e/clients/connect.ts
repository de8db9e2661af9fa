// The only part that differs between the two generations of the TypeScript SDK.

import assert from "node:assert/strict";

export type Json = Record<string, unknown>;

export interface CallOptions {
  signal?: AbortSignal;
  onprogress?: (notification: { progress: number }) => void;
}

export interface Connection {
  version: string | undefined;
  client: {
    listTools(): Promise<{ tools: { name: string; inputSchema: object; outputSchema?: object }[] }>;
    close(): Promise<void>;
  };
  callTool(name: string, args: Json, options?: CallOptions): Promise<Json>;
}

const { TOOLYARD_STDIO: binary, TOOLYARD_URL: url = "", TOOLYARD_TOKEN: token } = process.env;
const info = { name: "toolyard-e2e", version: "0" };
const stdio = binary && { command: binary, args: ["stdio"], env: process.env as Record<string, string> };
const http = { requestInit: token ? { headers: { Authorization: `Bearer ${token}` } } : {} };

export async function connectV1(): Promise<Connection> {
  const { Client } = await import("@modelcontextprotocol/sdk/client/index.js");
  const { StdioClientTransport } = await import("@modelcontextprotocol/sdk/client/stdio.js");
  const { StreamableHTTPClientTransport } = await import("@modelcontextprotocol/sdk/client/streamableHttp.js");
  const { LATEST_PROTOCOL_VERSION } = await import("@modelcontextprotocol/sdk/types.js");
  const client = new Client(info);
  let version: string | undefined;
  if (stdio) {
    // This SDK tells the version only to its transport, and the stdio one does not keep it.
    const setProtocolVersion = (agreed: string) => void (version = agreed);
    await client.connect(Object.assign(new StdioClientTransport(stdio), { setProtocolVersion }));
  } else {
    const transport = new StreamableHTTPClientTransport(new URL(url), http);
    await client.connect(transport);
    version = transport.protocolVersion;
  }
  assert.equal(version, LATEST_PROTOCOL_VERSION);
  return {
    version,
    client,
    callTool: (name, args, options) => client.callTool({ name, arguments: args }, undefined, options),
  };
}

export async function connectV2(): Promise<Connection> {
  const { Client, StreamableHTTPClientTransport } = await import("@modelcontextprotocol/client");
  const { StdioClientTransport } = await import("@modelcontextprotocol/client/stdio");
  const client = new Client(info, { versionNegotiation: { mode: "auto" } });
  await client.connect(stdio ? new StdioClientTransport(stdio) : new StreamableHTTPClientTransport(new URL(url), http));
  const version = client.getNegotiatedProtocolVersion();
  assert.equal(version, "2026-07-28");
  return { version, client, callTool: (name, args, options) => client.callTool({ name, arguments: args }, options) };
}
