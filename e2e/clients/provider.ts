// A real OpenID provider on loopback, with a login page that asks only for a name. It has new keys at each start.
// Usage: provider.ts PORT REDIRECT_URI PEOPLE_JSON. The file of people is read at each sign-in.

import { generateKeyPairSync, randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const [port, redirect, people] = process.argv.slice(2);
const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });

const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [{ client_id: "toolyard", client_secret: "the provider's secret+1", redirect_uris: [redirect] }],
  claims: { email: ["email", "email_verified"], profile: ["name"], groups: ["groups"] },
  cookies: { keys: [randomUUID()] },
  jwks: { keys: [{ ...key, kid: randomUUID() }] },
  pkce: { required: () => true },
  // The built-in pages load a font from the internet.
  features: { devInteractions: { enabled: false } },
  renderError: (context, out) => void (context.body = out),
  findAccount: (_, id) => ({ accountId: id, claims: () => ({ ...JSON.parse(readFileSync(people, "utf8"))[id], sub: id }) }),
});

async function logIn(request: IncomingMessage, response: ServerResponse): Promise<void> {
  const { params } = await provider.interactionDetails(request, response);
  if (request.method === "GET") {
    response.setHeader("content-type", "text/html");
    response.end('<!doctype html><form method="post"><input name="login"><button>Sign in</button></form>');
    return;
  }
  const accountId = new URLSearchParams(await text(request)).get("login") ?? "";
  const grant = new provider.Grant({ accountId, clientId: "toolyard" });
  grant.addOIDCScope(String(params.scope));
  await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

const protocol = provider.callback();
createServer((request, response) => {
  void (request.url?.startsWith("/interaction/") ? logIn : protocol)(request, response);
}).listen(Number(port), "127.0.0.1");
