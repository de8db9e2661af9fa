// Stands in for a GitHub Enterprise Server and for package indexes, on ports 443 and 80 of one address. git itself serves
// FOLDER/git/OWNER/NAME.git, to its owner alone; any other path is a file of FOLDER/www. Each request is printed.
// The token `ghp_NAME-secret` is NAME's. Usage: forge.ts ADDRESS FOLDER

import { spawn } from "node:child_process";
import { createHash, randomUUID } from "node:crypto";
import { existsSync, readFileSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { createServer as createPlainServer, type IncomingMessage, type ServerResponse } from "node:http";
import { createServer } from "node:https";
import { join } from "node:path";
import { buffer, text } from "node:stream/consumers";

const [address, folder] = process.argv.slice(2);
const codes = new Map<string, { login: string; challenge: string }>();
const issued = new Map<string, { login: string; access: string }>();

function loginOf(request: IncomingMessage): string | undefined {
  const [scheme, value = ""] = (request.headers.authorization ?? "").split(" ");
  const token = scheme === "Basic" ? atob(value).split(":")[1] : value;
  return /^ghp_(\w+)-secret$/.exec(token)?.[1] ?? [...issued.values()].find(({ access }) => access === token)?.login;
}

function json(response: ServerResponse, status: number, body: object): void {
  response.writeHead(status, { "content-type": "application/json" }).end(JSON.stringify(body));
}

// A refresh token works once, and takes its access token with it. The first one is about to expire.
function exchange(form: URLSearchParams): object {
  if (form.get("client_secret") !== "the-apps-secret") return { error: "incorrect_client_credentials" };
  const [code, refresh] = [form.get("code") ?? "", form.get("refresh_token") ?? ""];
  const challenge = createHash("sha256").update(form.get("code_verifier") ?? "").digest("base64url");
  const login = issued.get(refresh)?.login ?? (codes.get(code)?.challenge === challenge && codes.get(code)?.login);
  codes.delete(code);
  issued.delete(refresh);
  if (!login) return { error: refresh ? "bad_refresh_token" : "bad_verification_code" };
  const [access_token, refresh_token] = [`ghu_${randomUUID()}`, `ghr_${randomUUID()}`];
  issued.set(refresh_token, { login, access: access_token });
  console.log(refresh ? "renewed" : "issued", login);
  return { access_token, refresh_token, expires_in: refresh ? 28800 : 60, token_type: "bearer" };
}

async function git(request: IncomingMessage, response: ServerResponse, url: URL, login: string): Promise<void> {
  const env = {
    PATH: process.env.PATH,
    GIT_PROJECT_ROOT: join(folder, "git"),
    GIT_HTTP_EXPORT_ALL: "1",
    REMOTE_USER: login,
    REQUEST_METHOD: request.method,
    PATH_INFO: url.pathname,
    QUERY_STRING: url.search.slice(1),
    CONTENT_TYPE: request.headers["content-type"],
    HTTP_CONTENT_ENCODING: request.headers["content-encoding"],
  };
  const backend = spawn("git", ["http-backend"], { env, stdio: ["pipe", "pipe", "inherit"] });
  request.pipe(backend.stdin).on("error", () => {});
  const answer = await buffer(backend.stdout);
  const end = answer.indexOf("\r\n\r\n");
  const headers = Object.fromEntries(answer.toString("latin1", 0, end).split("\r\n").map((line) => line.split(": ")));
  response.writeHead(Number.parseInt(headers.Status ?? "200"), headers).end(answer.subarray(end + 4));
}

async function serve(request: IncomingMessage, response: ServerResponse): Promise<void> {
  const url = new URL(request.url ?? "", "https://forge");
  const [path, query, login] = [decodeURIComponent(url.pathname), url.searchParams, loginOf(request)];
  console.log(request.method, `${request.headers.host}${path}`, "as", login, request.headers["x-api-key"] ?? "");
  if (path === "/echo") {
    response.setHeader("x-echo", request.headers.authorization ?? "");
    return json(response, 200, request.headers);
  }
  if (path === "/login/oauth/authorize") {
    const code = randomUUID();
    codes.set(code, { login: query.get("login") ?? "octocat", challenge: query.get("code_challenge") ?? "" });
    const location = `${query.get("redirect_uri")}?${new URLSearchParams({ code, state: query.get("state") ?? "" })}`;
    return void response.writeHead(302, { location }).end();
  }
  if (path === "/login/oauth/access_token" && existsSync(join(folder, "outage"))) return json(response, 502, {});
  if (path === "/login/oauth/access_token") return json(response, 200, exchange(new URLSearchParams(await text(request))));
  if (path === "/api/v3/user" || path.includes(".git/")) {
    if (!login) return void response.writeHead(401, { "www-authenticate": 'Basic realm="forge"' }).end();
    if (path === "/api/v3/user") return json(response, 200, { id: 7, login, name: null });
    return path.startsWith(`/${login}/`) ? git(request, response, url, login) : json(response, 404, {});
  }
  const file = await readFile(join(folder, "www", path.endsWith("/") ? `${path}index.html` : path)).catch(() => null);
  response.writeHead(file ? 200 : 404, path.endsWith("/") ? { "content-type": "text/html" } : {}).end(file);
}

const [cert, key] = ["site.pem", "site.key"].map((name) => readFileSync(join(folder, name)));
createPlainServer(serve).listen(80, address, () => {
  createServer({ cert, key }, serve).listen(443, address, () => console.log("listening"));
});
