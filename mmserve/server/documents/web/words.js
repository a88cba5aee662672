// Chooses the first of the browser's languages that the page knows, and makes sentences in it.

import { CHINESE, CHINESE_FINDINGS } from "./chinese.js";
import { ENGLISH } from "./english.js";

const MAX_LISTED_VALUES = 10;

export const isEnglish = !navigator.languages.find((tag) => /^(en|zh)\b/i.test(tag))?.startsWith("zh");
export const language = isEnglish ? "en" : "zh-CN";
export const words = isEnglish ? ENGLISH : CHINESE;

function fill(template, valueOf) {
  return template.replace(/\{(\w+)\}/g, (_, name) => valueOf(name));
}

export function duration(total) {
  const counts = { hours: total / 3600, minutes: (total / 60) % 60, seconds: Math.ceil(total) % 60 };
  const parts = Object.entries(counts).filter(([, count]) => count >= 1);
  return parts.map(([unit, count]) => `${Math.floor(count)} ${words.units[unit]}`).join(" ");
}

export function explain({ reason, param, code, values }) {
  const { errors } = words;
  return fill(errors[reason] ?? errors[param] ?? errors[code] ?? errors.other, (name) => values[name]);
}

/** Of a page's `problems`, `repairs` or `remarks`. A `detail` is the cause of a failure, which only the server can word. */
export function sentences(page, group) {
  if (isEnglish) return (page[group] ?? []).map((text) => ({ text: `This page ${text}` }));
  return Object.entries(CHINESE_FINDINGS[group]).flatMap(([kind, template]) => {
    const found = page.findings.filter((finding) => finding.kind === kind);
    const listed = (name) => [...new Set(found.map(({ values }) => values[name]))].slice(0, MAX_LISTED_VALUES).join("、");
    const text = fill(template, (name) => (name === "count" ? found.length : listed(name)));
    return found.length ? [{ text, detail: listed("reason") }] : [];
  });
}
