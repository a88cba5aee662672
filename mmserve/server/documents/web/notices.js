// What the page says about failures, about a silent server, and in passing.

import { silentSeconds } from "./api.js";
import { byId, element, setText } from "./dom.js";
import { duration, explain, isEnglish, words } from "./words.js";

const TOAST_MILLISECONDS = 4000;
const MIN_SILENT_SECONDS = 8;
const MILD_REASONS = ["needs_key", "encrypted"];
const QUESTIONS = { needs_key: "key", wrong_key: "key", encrypted: "password", wrong_password: "password" };

let toastTimer = null;

export function toast(text) {
  byId("toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => byId("toast").replaceChildren(), TOAST_MILLISECONDS);
}

/** The server writes English, so in another language its own words are folded away. */
export function original(text) {
  const quoted = element("p", { lang: "en" }, text);
  return isEnglish ? quoted : element("details", {}, element("summary", {}, words.original), quoted);
}

export function clearFailure() {
  for (const id of ["error", "key-form", "password-form"]) byId(id).hidden = true;
}

/** `name` is that of the file that it is about, if any. */
export function showFailure(failure, name) {
  clearFailure();
  const explanation = explain(failure);
  setText("explanation", name ? words.about(name, explanation) : explanation);
  byId("cause").replaceChildren(failure.message && original(failure.message));
  const isMild = MILD_REASONS.includes(failure.reason) || failure.param === "prompt" || failure.code === 503;
  byId("error").classList.toggle("is-notice", isMild);
  byId("error").hidden = false;
  byId("error").scrollIntoView({ block: "nearest" });
  const question = QUESTIONS[failure.reason];
  if (!question) return;
  byId(`${question}-form`).hidden = false;
  byId(question).select();
  byId(question).focus();
}

/** `setback` is the failure that the page is waiting out, if any. */
export function showSilence(isWaiting, setback) {
  const seconds = isWaiting ? silentSeconds() : 0;
  const isSilent = seconds >= MIN_SILENT_SECONDS;
  byId("silence").hidden = !isSilent && !setback;
  setText("setback", setback && !isSilent ? explain(setback) : "");
  setText("silent-for", isSilent ? words.silent(duration(seconds)) : "");
}
