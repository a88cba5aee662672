// A document that the server has accepted: a job or, where the server keeps none, a stream. Both give a stream's events.

import { call, Failure, hear, readJson, sleep, unreachable, upload } from "./api.js";

const POLL_MILLISECONDS = 500;
const PAGES_PER_POLL = 20;
// A request on a connection that has died would never end. Only the result may rightly take longer than this.
const GIVE_UP_MILLISECONDS = 60_000;
const OUTPUTS = { preview: true, json: true };

export class Job {
  #fetched = new Set();
  #hasFailed = false;

  /** `start` is the job as the server describes it. */
  constructor(start) {
    this.start = start;
    this.id = start.id;
  }

  static async find(id) {
    return new Job(await call(`jobs/${encodeURIComponent(id)}`));
  }

  /** Outlasts any failure that may pass. After another, it can be called again, and goes on where it was. */
  async *events(signal) {
    while (!signal.aborted) {
      try {
        if (yield* this.#poll()) return;
      } catch (failure) {
        if (!failure.mayPass || this.#hasFailed) throw failure;
        yield { event: "progress", pages: [], setback: failure };
        await sleep(POLL_MILLISECONDS);
      }
    }
  }

  cancel() {
    return call(`jobs/${this.id}/cancel`, { method: "POST" });
  }

  remove() {
    return call(`jobs/${this.id}`, { method: "DELETE" });
  }

  #get(rest) {
    return call(`jobs/${this.id}${rest}`, { signal: AbortSignal.timeout(GIVE_UP_MILLISECONDS) });
  }

  /** Returns whether the job has ended, and all of it is here. */
  async *#poll() {
    const { state, finished, progress, queue_position, error } = await this.#get("");
    yield { event: "progress", pages: progress, queue_position };
    const lacking = finished.filter((number) => !this.#fetched.has(number));
    for (const number of lacking.slice(0, PAGES_PER_POLL)) {
      yield await this.#get(`/pages/${number}`);
      this.#fetched.add(number);
    }
    if (lacking.length > PAGES_PER_POLL) return false;
    if (state === "queued" || state === "running") {
      await sleep(POLL_MILLISECONDS);
      return false;
    }
    this.#hasFailed = state === "failed";
    if (this.#hasFailed) throw new Failure(error);
    if (state === "done") {
      const { markdown, json, pdf, pdf_error, pages } = await call(`jobs/${this.id}/result?figures=false`);
      yield { event: "output", kind: "markdown", text: markdown };
      yield { event: "output", kind: "json", text: JSON.stringify(json) };
      if (pdf) yield { event: "output", kind: "pdf", text: pdf };
      yield { event: "done", pdf_error, failed: pages.filter((page) => page.status === "failed") };
    }
    return true;
  }
}

class Stream {
  id = null;
  #reader;
  #isCancelled = false;
  #events = this.#read();

  constructor(response) {
    this.#reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  }

  static async open(response) {
    const stream = new Stream(response);
    stream.start = (await stream.#events.next()).value;
    return stream;
  }

  events() {
    return this.#events;
  }

  /** Hanging up frees the server's pages. */
  async cancel() {
    this.#isCancelled = true;
    await this.#reader.cancel().catch(() => {}); // it may have broken already
  }

  remove() {
    return this.cancel();
  }

  async *#read() {
    let unfinished = "";
    while (true) {
      const { value, done } = await hear(this.#reader.read());
      if (this.#isCancelled) return;
      if (done) unreachable();
      const lines = value.split("\n");
      lines[0] = unfinished + lines[0];
      unfinished = lines.pop();
      for (const line of lines.filter(Boolean)) {
        const event = JSON.parse(line.slice("data: ".length));
        if (event.error) throw new Failure(event.error);
        yield event;
        if (event.event === "done") return;
      }
    }
  }
}

/** Resolves once the server has opened the file. `fields` are the form's, with the file. */
export async function submit(fields, signal) {
  try {
    const response = await upload("jobs", { ...OUTPUTS, ...fields }, signal);
    return new Job(await readJson(response));
  } catch (failure) {
    if (failure.reason !== "keeps_nothing") throw failure;
    return Stream.open(await upload("parse", { ...OUTPUTS, ...fields, stream: true }, signal));
  }
}
