// Plays the browser for Perfetto's engine worker: requests come from stdin, and replies go to stdout.
const { readFileSync } = require("node:fs");
const { basename, dirname, join } = require("node:path");
const { Console } = require("node:console");

const bundle = process.argv[2];
const worker = { location: { href: "file:///" } };

// The worker fetches its WebAssembly with a synchronous request.
function FileRequest() {
  let name;
  this.open = (method, url) => (name = basename(url));
  this.send = () => (this.response = readFileSync(join(dirname(bundle), name)));
}

// Hiding `process` makes the bundle take its browser branch.
const names = ["self", "WorkerGlobalScope", "XMLHttpRequest", "console", "process"];
const start = new Function(...names, readFileSync(bundle, "utf8"));
start(worker, Object, FileRequest, new Console(process.stderr), undefined);

const channel = { postMessage: (bytes) => process.stdout.write(Buffer.from(bytes)) };
worker.onmessage({ data: channel });
process.stdin.on("data", (bytes) => channel.onmessage({ data: new Uint8Array(bytes) }));
