// Stands in for a site that publishes JSON. Any request gets the file that is named after its path, with `_` for `/`,
// and is printed. Usage: site.ts PORT FOLDER CERTIFICATE KEY

import { readFile, readFileSync } from "node:fs";
import { createServer } from "node:https";
import { join } from "node:path";

const [port, folder, certificate, key] = process.argv.slice(2);

createServer({ cert: readFileSync(certificate), key: readFileSync(key) }, (request, response) => {
  console.log(request.method, request.url);
  readFile(join(folder, (request.url ?? "").replaceAll("/", "_")), (error, content) => {
    response.writeHead(error ? 404 : 200, { "content-type": "application/json" }).end(content);
  });
}).listen(Number(port), "127.0.0.1");
