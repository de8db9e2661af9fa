// Goes from a bare URL to a tool call with the SDK's own OAuth client, and again after its token has been revoked, which
// takes a refresh. It prints "OPEN url" for the person's browser. Usage: sign-in.ts 1|2 MCP_URL CLIENT_NAME

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";

const [generation, url, clientName] = process.argv.slice(2);

const returned = Promise.withResolvers<URLSearchParams>();
const listener = createServer((request, response) => {
  returned.resolve(new URL(request.url ?? "", "http://127.0.0.1").searchParams);
  response.end("Signed in; close this page.");
}).listen(0, "127.0.0.1");
await once(listener, "listening");
const redirectUrl = `http://127.0.0.1:${(listener.address() as AddressInfo).port}/callback`;

// What the SDK hands over is handed back unread, and its types differ between the generations.
const saved: Record<string, any> = {};
let signIns = 0;
const authProvider = {
  redirectUrl,
  clientMetadata: { client_name: clientName, redirect_uris: [redirectUrl], grant_types: ["authorization_code", "refresh_token"] },
  state: () => "a state",
  clientInformation: () => saved.client,
  saveClientInformation: (client: unknown) => void (saved.client = client),
  tokens: () => saved.tokens,
  saveTokens: (tokens: unknown) => void (saved.tokens = tokens),
  codeVerifier: () => saved.verifier,
  saveCodeVerifier: (verifier: string) => void (saved.verifier = verifier),
  discoveryState: () => saved.discovery,
  saveDiscoveryState: (discovery: unknown) => void (saved.discovery = discovery),
  redirectToAuthorization(page: URL) {
    signIns += 1;
    console.log(`OPEN ${page}`);
  },
};

const info = { name: "toolyard-e2e", version: "0" };
const call = { name: "devbox_exec", arguments: { command: "echo signed in" } };

async function first(): Promise<() => Promise<unknown>> {
  const { Client } = await import("@modelcontextprotocol/sdk/client/index.js");
  const { StreamableHTTPClientTransport } = await import("@modelcontextprotocol/sdk/client/streamableHttp.js");
  const { UnauthorizedError } = await import("@modelcontextprotocol/sdk/client/auth.js");
  const transport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });
  const [refused, client] = [transport(), new Client(info)];
  await assert.rejects(new Client(info).connect(refused), UnauthorizedError);
  await refused.finishAuth((await returned.promise).get("code") ?? "");
  await client.connect(transport());
  return async () => (await client.callTool(call)).structuredContent;
}

async function second(): Promise<() => Promise<unknown>> {
  const { Client, StreamableHTTPClientTransport } = await import("@modelcontextprotocol/client");
  const transport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });
  const newClient = () => new Client(info, { versionNegotiation: { mode: "auto" } });
  const [refused, client] = [transport(), newClient()];
  await assert.rejects(newClient().connect(refused), /Unauthorized/i);
  await refused.finishAuth(await returned.promise);
  await client.connect(transport());
  return async () => (await client.callTool(call)).structuredContent;
}

const run = await (generation === "1" ? first : second)();
assert.partialDeepStrictEqual(await run(), { stdout: "signed in\n" });

const { client_id, client_secret = "" } = saved.client;
const token = saved.tokens.access_token;
const revoked = await fetch(new URL("/revoke", url), { method: "POST", body: new URLSearchParams({ client_id, client_secret, token }) });
assert.equal(revoked.status, 200);
while (saved.tokens.access_token === token) assert.partialDeepStrictEqual(await run(), { stdout: "signed in\n" });
assert.equal(signIns, 1);
process.exit(0);
