// Small pieces that several pages show.
import { parse } from "./api.js";
import { h, put } from "./dom.js";
import { OUTCOMES, t } from "./words.js";

// These draw nothing, or reverse the text around them, so any could disguise what is being approved.
const HIDDEN = /([\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\p{Cf}\p{Default_Ignorable_Code_Point}])/u;
const DIRECTION = /(\p{Bidi_Control})/u;

function reveal(text, pattern) {
  const parts = text.split(pattern);
  if (parts.length < 2000) return parts.map((part, index) => (index % 2 ? h("mark", codeOf(part)) : part));
  return parts.map((part, index) => (index % 2 ? `[${codeOf(part)}]` : part)).join(""); // too many for an element each
}
const codeOf = (mark) => `U+${mark.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;

/** Prose keeps the joiners that emoji and some scripts need. */
export const prose = (text) => h("bdi.text", reveal(text, DIRECTION));
export const exact = (text) => h("bdi.text", reveal(text, HIDDEN));

export const pair = (name, value) => h("div", h("dt", name), h("dd", value));

/** Any JSON value, as names and values. */
export function plain(value, depth = 0) {
  const entries = value && typeof value === "object" && depth < 5 ? Object.entries(value) : [];
  if (!entries.length) return exact(typeof value === "string" && value.trim() ? value : JSON.stringify(value));
  if (Array.isArray(value)) return h("ol.values", value.map((each) => h("li", plain(each, depth + 1))));
  return h("dl.values", entries.map(([name, each]) => pair(exact(name), plain(each, depth + 1))));
}

/** Text, which may hold JSON. */
export function readable(text) {
  try {
    return /^[[{]/.test(text) ? plain(parse(text)) : prose(text);
  } catch {
    return prose(text);
  }
}

export const runLink = ({ id, scope }) =>
  `#/runs/${encodeURIComponent(id)}${scope ? `?scope=${encodeURIComponent(scope)}` : ""}`;
export const badge = (status, label = OUTCOMES[status] ?? status) => h(`span.badge.${status}`, label);
export const facts = (...each) => h(".facts", each.filter(Boolean).map((fact) => h("span", fact)));
export const empty = (title, hint) => h(".empty", h("strong", title), hint && h("p", hint));
export const loading = () => h(".empty.loading", { role: "status" }, t("Loading…"));
export const problem = (error) => h("p.problem", { role: "alert" }, error.message);
export const card = (title, ...body) => h("section.card", h("h2", title), body);
export const tile = (name, value, note) => h(".tile", h("span", name), h("strong", value), note && h("small", note));
export const heading = (title, ...beside) => h("header.heading", h("h1", { tabindex: -1 }, title), beside);

export const choice = (label, options, chosen, onchange) =>
  h("select", { "aria-label": label, onchange: (event) => onchange(event.target.value) },
    options.map(([value, name]) => h("option", { value, selected: value === chosen }, name)));

/** A fold whose body is fetched when it is opened. */
export function fold(key, title, load) {
  const body = h(".unfolded");
  const ontoggle = async ({ target }) => target.open && put(put(body, loading()), await load().catch(problem));
  return h("details", { "data-key": key, ontoggle }, h("summary", title), body);
}
