// Calls to the server. URLs are relative, so the page also works below a proxy's prefix.

const KEY_NAME = "mmserve-api-key";
const PING_MILLISECONDS = 2000;

let silentSince = null; // when the first request since the server's last word was sent

/** Has the fields of the server's errors. One that arises in the browser has only a `reason`, and its `values`. */
export class Failure extends Error {
  constructor({ message = "", ...fields }) {
    super(message);
    Object.assign(this, fields);
  }

  get mayPass() {
    return this.reason === "unreachable" || [429, 502, 503, 504].includes(this.code);
  }
}

/** The key lasts as long as the tab. */
export function setKey(key) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  sessionStorage.setItem(KEY_NAME, String.fromCharCode(...new TextEncoder().encode(key.trim())));
}

export function silentSeconds() {
  return silentSince === null ? 0 : Math.floor((performance.now() - silentSince) / 1000);
}

export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

export function unreachable() {
  throw new Failure({ reason: "unreachable" });
}

/** Awaits something that the server owes at once, and counts the time as silence. */
export async function hear(promise) {
  silentSince ??= performance.now();
  const answer = await promise.catch(unreachable);
  silentSince = null;
  return answer;
}

async function request(path, options, awaited) {
  const key = sessionStorage.getItem(KEY_NAME);
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await awaited(fetch(`v1/${path}`, { ...options, headers, cache: "no-store" }));
  if (response.ok) return response;
  const code = response.status;
  if (code === 401) throw new Failure({ code, reason: key ? "wrong_key" : "needs_key" });
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  throw new Failure(body?.error?.message ? body.error : { code, message: `HTTP ${code}` });
}

/** A long body that is still arriving is not silence. */
export async function readJson(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  while (true) {
    const { value, done } = await hear(reader.read());
    if (done) return JSON.parse(text);
    text += value;
  }
}

export async function call(path, options) {
  return readJson(await request(path, options, hear));
}

export function describeServer(signal) {
  return call("parse", { signal });
}

/** An upload may rightly take minutes, so smaller requests find out meanwhile whether the server is alive. */
export async function upload(path, fields, signal) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  let isSending = true;
  const ping = () => isSending && describeServer().catch(() => {}).then(pingLater);
  const pingLater = () => sleep(PING_MILLISECONDS).then(ping);
  pingLater();
  try {
    return await request(path, { method: "POST", body, signal }, (sent) => sent.catch(unreachable));
  } finally {
    isSending = false;
  }
}
