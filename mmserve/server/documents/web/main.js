// Sends the user's file, and follows its run. What is shown stays until the server has accepted the next file.

import { describeServer, Failure, setKey } from "./api.js";
import { byId, instead, setText } from "./dom.js";
import { clearFailure, showFailure, showSilence } from "./notices.js";
import { checkReadable, onFile, openChooser } from "./picker.js";
import { Job, submit } from "./runs.js";
import { RunView } from "./view.js";
import { duration, language, words } from "./words.js";

const RETRY_MILLISECONDS = 2000;
const OWN_JOB = "mmserve-job";
// No option makes the server take such a file, so "Parse again" goes back to the one that is shown.
const FINAL_REASONS = ["damaged", "unsupported", "body_too_large"];

const range = byId("options").elements.pages;
let server = null; // its description, once it has answered
let file = null; // the one that "Parse again" sends
let isUnsent = false; // it waits for the server, or for the key
let usedRange = null; // as it was last sent
let sending = null; // the AbortController of the upload that is under way
let shown = null; // a `run`, its `view`, its `file`, whether the server `isKeeping` it, and the `following` of it

/** The address names the job, so that a reload, a bookmark or the browser's history brings it back. */
function setAddress(id) {
  history.replaceState(null, "", id ? `?job=${id}` : location.pathname);
}

function setFile(chosen) {
  file = chosen;
  byId("again").hidden = !file;
}

/** Asked before every upload too, since the server may have been restarted with other settings. */
async function learnServer(signal) {
  const described = await describeServer(signal);
  if (described.read !== server?.read) byId("read").value = described.read;
  server = described;
  setText("model", server.model);
  setText("device", server.device);
  setText("keeping", words.keeping(duration(server.keep_seconds)));
  byId("about").hidden = false;
  byId("picker").hidden = server.needs === "model";
  byId("prompt").hidden = server.needs !== "prompt";
}

async function connect() {
  try {
    await learnServer();
    clearFailure();
    if (server.needs) showFailure(new Failure({ param: server.needs }));
    const id = new URLSearchParams(location.search).get("job");
    const found = id && !shown && (await Job.find(id));
    if (found && !shown) show(found);
    else if (shown?.needsKey) follow(shown);
  } catch (failure) {
    showFailure(failure);
    if (failure.mayPass) setTimeout(connect, RETRY_MILLISECONDS);
    if (failure.reason !== "not_found") return;
    setAddress(null);
  }
  if (isUnsent) send();
}

async function follow(own) {
  const { signal } = own.following;
  own.needsKey = false;
  own.view.setRunning(true);
  try {
    for await (const event of own.run.events(signal)) {
      if (signal.aborted) return;
      own.view.take(event);
    }
  } catch (failure) {
    if (signal.aborted) return;
    own.needsKey = failure.code === 401;
    own.isKeeping &&= failure.reason !== "not_found";
    showFailure(failure, own.view.result.source);
  }
  if (!signal.aborted) own.view.setRunning(false);
}

function show(run, sentFile = null, sentAt = null) {
  shown?.following.abort();
  const view = new RunView(run.start, sentAt);
  shown = { run, view, file: sentFile, isKeeping: Boolean(run.id), following: new AbortController() };
  setAddress(run.id);
  follow(shown);
}

/** Frees the server of the run that is replaced, unless it came by a link, and so may be someone else's. */
function replaceShown(run, sentFile, sentAt) {
  const old = shown?.run;
  if (old && (!old.id || old.id === sessionStorage.getItem(OWN_JOB))) old.remove().catch(() => {}); // it expires too
  sessionStorage.setItem(OWN_JOB, run.id);
  show(run, sentFile, sentAt);
}

async function accepted(fields, signal) {
  await checkReadable(fields.file);
  await learnServer(signal);
  // A browser may report a refusal that comes during the upload as a lost connection.
  if (fields.file.size > server.max_body_mb * 2 ** 20) {
    throw new Failure({ reason: "body_too_large", values: { limit_mb: server.max_body_mb } });
  }
  if (server.needs && !fields.prompt) throw new Failure({ param: server.needs });
  return submit(fields, signal).catch(async (failure) => {
    await checkReadable(fields.file);
    throw failure;
  });
}

function stopSending() {
  sending?.abort();
  sending = null;
  byId("sending").hidden = true;
}

async function send() {
  stopSending();
  const { signal } = (sending = new AbortController());
  const fields = { ...Object.fromEntries(new FormData(byId("options"))), password: byId("password").value, file };
  const sentAt = performance.now();
  isUnsent = false;
  usedRange = range.value;
  clearFailure();
  setText("sending-text", words.sending(file.name));
  byId("sending").hidden = false;
  byId("sending").scrollIntoView({ block: "nearest" });
  try {
    const run = await accepted(fields, signal);
    if (signal.aborted) return run.remove();
    sending = null; // a stream lives on this signal
    replaceShown(run, fields.file, sentAt);
  } catch (failure) {
    if (signal.aborted) return;
    showFailure(failure, file.name);
    isUnsent = failure.code === 401;
    if (FINAL_REASONS.includes(failure.reason) && shown) setFile(shown.file);
  }
  stopSending();
}

function choose(chosen) {
  if (chosen.name !== file?.name) {
    if (range.value === usedRange) range.value = ""; // it was meant for the last file
    byId("password").value = "";
  }
  setFile(chosen);
  isUnsent = true;
  if (server) send();
}

async function removeShown() {
  if (!confirm(words.confirmRemoval)) return;
  await shown.run.remove().catch((failure) => {
    if (failure.reason !== "not_found") throw failure;
  });
  shown = null;
  location.replace(location.pathname);
}

document.documentElement.lang = language;
for (const labelled of document.querySelectorAll("[data-text]")) labelled.textContent = words[labelled.dataset.text];

onFile(choose);
instead(byId("key-form"), "submit", () => {
  setKey(byId("key").value);
  connect();
});
instead(byId("password-form"), "submit", send);
instead(byId("options"), "submit", () => (file ? send() : openChooser()));
instead(byId("stop-sending"), "click", () => {
  stopSending();
  byId("choose").focus();
});
instead(byId("cancel"), "click", () => shown.run.cancel().catch(showFailure));
instead(byId("remove"), "click", () => removeShown().catch(showFailure));
instead(byId("exports"), "click", ({ target }) => shown.view.export(target.dataset).catch(showFailure));
addEventListener("beforeunload", (event) => {
  // The browser asks first where leaving would lose work.
  const mayBeLost = shown && (!shown.isKeeping || shown.view.setback);
  if (sending || (mayBeLost && (shown.view.isRunning || shown.view.result.pages.size))) event.preventDefault();
});
setInterval(() => showSilence(!server || sending || shown?.view.isRunning, shown?.view.setback), 500);
connect();
